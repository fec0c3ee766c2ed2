"""What a block needs of a linear layer, whatever that is made of, and the kinds that there are."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tilewright._kernels.formats.operand import Operand
from tilewright._kernels.product import Epilogue, Term, product
from tilewright._kernels.product.notes import note_unrounded
from tilewright._ops.lora import LORA_LINEAR
from tilewright._ops.lora.reference import Adapter
from tilewright._ops.matmul.quantized import QUANTIZED_LINEAR
from tilewright._ops.matmul.reference import linear
from tilewright._ops.quantize.reference import values_of
from tilewright._runtime import boundary
from tilewright._runtime.checks import KERNEL_DTYPES
from tilewright._runtime.layout import product_dtype


class Gradients(Protocol):
    """One backward of a base. `of_input` runs first, and may keep what `of_parameters` needs too."""

    @property
    def reads_input(self) -> bool:
        """Whether `of_parameters` needs `x`, which a block would have to compute again."""

    def of_input(self, dy: Tensor, out: Tensor, epilogue: Epilogue) -> None: ...

    def input_term(self, dy: Tensor) -> Term | None:
        """The input's gradient as a term for another product to add, in place of `of_input`; None if it is not one."""

    def of_parameters(self, dy: Tensor, x: Tensor | None) -> Sequence[Tensor | None]:
        """One for each of the base's `tensors`."""


class Saved(NamedTuple):
    """What a forward leaves for its backward. Autograd keeps the tensors, so `restore` must hold none."""

    restore: Callable[..., Any]  # of the op's name, which of the `tensors` that were read want a gradient, and these
    tensors: tuple[Tensor | None, ...]


class Projection(Protocol):
    """A linear layer, for one call: a `Base`, or `LoRA` around one."""

    @property
    def tensors(self) -> Sequence[Tensor | None]:
        """All that it reads. The block checks their device and storage."""

    def outputs_for(self, inputs: int) -> int | None:
        """How many features it makes of this many; None unless all of its shapes fit."""

    def prepared(self, dtype: torch.dtype, autocast: bool) -> Any:
        """Itself, differentiably cast for products in `dtype`; None if its dtypes do not allow them."""


class Base(Projection, Protocol):
    """Its inputs, results and their gradients are matrices in the product's dtype."""

    @property
    def weight_count(self) -> int:
        """Inputs × outputs."""

    @property
    def is_one_product(self) -> bool:
        """Whether it has no bias, and a weight that `matrix` and its gradients' `input_term` give."""

    def matrix(self) -> Tensor | Operand:
        """(N, K), for a block that runs the product itself."""

    def forward(self, op: str, x: Tensor, out: Tensor, epilogue: Epilogue) -> None:
        """The epilogue has no bias: that is the base's own to add."""

    def saved(self) -> Saved:
        """For its `Gradients`. It is asked before `forward`, which a recomputation may never reach."""

    def reference(self, x: Tensor) -> Tensor:
        """The result in plain PyTorch, for an `x` of any shape and dtype."""


class Dense(NamedTuple):
    """`F.linear`."""

    weight: Tensor
    bias: Tensor | None = None

    @property
    def tensors(self) -> Sequence[Tensor | None]:
        return self

    @property
    def weight_count(self) -> int:
        return self.weight.numel()

    @property
    def is_one_product(self) -> bool:
        return self.bias is None

    def matrix(self) -> Tensor:
        return self.weight

    def outputs_for(self, inputs: int) -> int | None:
        shape = self.weight.shape
        fits = len(shape) == 2 and shape[1] == inputs and (self.bias is None or self.bias.shape == shape[:1])
        return shape[0] if fits else None

    def prepared(self, dtype: torch.dtype, autocast: bool) -> "Dense | None":
        weight, bias = self
        if weight.dtype is dtype and (bias is None or bias.dtype is dtype):
            return self
        if autocast and weight.dtype in KERNEL_DTYPES and (bias is None or bias.dtype in KERNEL_DTYPES):
            return Dense(weight.to(dtype), bias if bias is None else bias.to(dtype))
        return None

    def forward(self, op: str, x: Tensor, out: Tensor, epilogue: Epilogue) -> None:
        product(op, x, self.weight.T, out, epilogue if self.bias is None else epilogue._replace(bias=self.bias))

    def saved(self) -> Saved:
        return Saved(DenseGradients, (self.weight,))

    def reference(self, x: Tensor) -> Tensor:
        dtype = product_dtype(x)
        return linear(x.to(dtype), self.weight.to(dtype), self.bias if self.bias is None else self.bias.to(dtype))


class DenseGradients(NamedTuple):
    op: str
    wanted: Sequence[bool]
    weight: Tensor

    @property
    def reads_input(self) -> bool:
        wants_weight, _ = self.wanted
        return wants_weight

    def of_input(self, dy: Tensor, out: Tensor, epilogue: Epilogue) -> None:
        product(self.op, dy, self.weight, out, epilogue)

    def input_term(self, dy: Tensor) -> Term:
        return Term(dy, self.weight)

    def of_parameters(self, dy: Tensor, x: Tensor | None) -> Sequence[Tensor | None]:
        (wants_weight, wants_bias), dweight = self.wanted, None
        if wants_weight:
            assert x is not None
            dweight = self.weight.new_empty(self.weight.shape)
            product(self.op, dy.T, x, dweight)
        return dweight, dy.sum(0) if wants_bias else None


class Quantized(NamedTuple):
    """`F.linear` with a packed weight, which gets no gradient. The operand is a consistent (N, K)."""

    operand: Operand
    bias: Tensor | None = None

    @property
    def tensors(self) -> Sequence[Tensor | None]:
        q = self.operand
        return q.data, q.scale, q.block_scales, q.zero_points, q.permutation, *(q.nesting or ()), self.bias

    @property
    def weight_count(self) -> int:
        return self.operand.data.shape[0] * self.operand.width

    @property
    def is_one_product(self) -> bool:
        return self.bias is None and not self.operand.int8_activations

    def matrix(self) -> Operand:
        return self.operand

    def outputs_for(self, inputs: int) -> int | None:
        rows = self.operand.data.shape[:-1]
        fits = len(rows) == 1 and self.operand.width == inputs and (self.bias is None or self.bias.shape == rows)
        return rows[0] if fits else None

    def prepared(self, dtype: torch.dtype, autocast: bool) -> "Quantized | None":
        operand, bias = self
        if QUANTIZED_LINEAR.choose(operand.data).fallback:
            return None
        if bias is None or bias.dtype is dtype:
            return self
        return Quantized(operand, bias.to(dtype)) if autocast and bias.dtype in KERNEL_DTYPES else None

    def forward(self, op: str, x: Tensor, out: Tensor, epilogue: Epilogue) -> None:
        note_unrounded(x, weight := self.operand.T)
        product(op, x, weight, out, epilogue if self.bias is None else epilogue._replace(bias=self.bias))

    def saved(self) -> Saved:
        # The small parts go round the saved-tensor hooks, whose Python would take longer than their kernels.
        data, *small, _ = self.tensors
        held = boundary.Held(small)
        return Saved(functools.partial(QuantizedGradients, self.operand._replace(data=None), held), (data,))  # type: ignore[arg-type]

    def reference(self, x: Tensor) -> Tensor:
        return Dense(values_of(self.operand), self.bias).reference(x)


class QuantizedGradients:
    reads_input = False

    def __init__(self, rest: Operand, held: boundary.Held, op: str, wanted: Sequence[bool], data: Tensor) -> None:
        held.check(op, "a packed weight")
        self.op, self.wanted, self.operand = op, wanted, rest._replace(data=data)

    def of_input(self, dy: Tensor, out: Tensor, epilogue: Epilogue) -> None:
        product(self.op, dy, self.operand, out, epilogue)

    def input_term(self, dy: Tensor) -> Term:
        return Term(dy, self.operand)

    def of_parameters(self, dy: Tensor, x: Tensor | None) -> Sequence[Tensor | None]:
        return *[None] * (len(self.wanted) - 1), dy.sum(0) if self.wanted[-1] else None


class LoRA(NamedTuple):
    """A base, and at least one adapter."""

    base: Base
    adapters: tuple[Adapter, ...]
    kernels: Any = None  # once it is prepared

    @property
    def tensors(self) -> Sequence[Tensor | None]:
        return [*self.base.tensors, *[matrix for a, b, _, _ in self.adapters for matrix in (a, b)]]

    def outputs_for(self, inputs: int) -> int | None:
        outputs = self.base.outputs_for(inputs)
        for each in self.adapters:
            if each.a.shape[1:] != (inputs,) or each.b.shape != (outputs, each.a.shape[0]):
                return None
        return outputs

    def prepared(self, dtype: torch.dtype, autocast: bool) -> "LoRA | None":
        """The kernels cast the adapters as they stack them."""
        for a, b, _, dropout_p in self.adapters:
            if a.dtype not in KERNEL_DTYPES or b.dtype not in KERNEL_DTYPES or not 0 <= dropout_p <= 1:
                return None
        if (base := self.base.prepared(dtype, autocast)) is None:  # first, since `explain` lists each choice
            return None
        route = LORA_LINEAR.choose(self.adapters[0].a)
        return None if route.fallback else LoRA(base, self.adapters, route.kernels)


def base_of(projection: Any) -> Any:
    return projection.base if type(projection) is LoRA else projection


def adapters_in(projection: Projection) -> tuple[Adapter, ...]:
    return projection.adapters if type(projection) is LoRA else ()
