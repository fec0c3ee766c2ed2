"""What a block needs of a linear layer, whatever that is made of, and the plain kind."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tilewright._kernels.product import ACCUMULATE, STORE, Epilogue, product
from tilewright._ops.matmul.reference import linear
from tilewright._runtime.checks import KERNEL_DTYPES
from tilewright._runtime.layout import product_dtype


class Gradients(Protocol):
    """One backward of a projection. `of_input` runs first, and may keep what `of_parameters` needs too."""

    @property
    def reads_input(self) -> bool:
        """Whether `of_parameters` needs `x`, which a block would have to compute again."""

    def of_input(self, dy: Tensor, out: Tensor, accumulate: bool) -> None:
        """Writes it to `out`, or adds it."""

    def of_parameters(self, dy: Tensor, x: Tensor | None) -> Sequence[Tensor | None]:
        """One for each of the projection's `tensors`."""


class Saved(NamedTuple):
    """What a forward leaves for its backward. Autograd keeps the tensors, so `restore` must hold none."""

    restore: Callable[..., Gradients]  # of the op's name, which of `Projection.tensors` want a gradient, and `tensors`
    tensors: tuple[Tensor | None, ...]


class Projection(Protocol):
    """A linear layer, for one call. Its inputs, results and their gradients are matrices in the product's dtype."""

    @property
    def tensors(self) -> Sequence[Tensor | None]:
        """All that it reads. The block checks their device and storage."""

    def outputs_for(self, inputs: int) -> int | None:
        """How many features it makes of this many; None unless all of its shapes fit."""

    def prepared(self, dtype: torch.dtype, autocast: bool) -> "Projection | None":
        """Itself, differentiably cast for products in `dtype`; None if its dtypes do not allow them."""

    def forward(self, op: str, x: Tensor, out: Tensor, accumulate: bool) -> Saved:
        """Writes the result to `out`, or adds it."""

    def reference(self, x: Tensor) -> Tensor:
        """The result in plain PyTorch, for an `x` of any shape and dtype."""


class Dense(NamedTuple):
    """`F.linear`."""

    weight: Tensor
    bias: Tensor | None = None

    @property
    def tensors(self) -> Sequence[Tensor | None]:
        return self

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

    def forward(self, op: str, x: Tensor, out: Tensor, accumulate: bool) -> Saved:
        if self.bias is None:
            product(op, x, self.weight.T, out, ACCUMULATE if accumulate else STORE)
        elif accumulate:  # the vendor's product takes a bias or a residual, but not both
            biased = torch.empty_like(out)
            product(op, x, self.weight.T, biased, Epilogue(self.bias))
            out.add_(biased)
        else:
            product(op, x, self.weight.T, out, Epilogue(self.bias))
        return self.saved()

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

    def of_input(self, dy: Tensor, out: Tensor, accumulate: bool) -> None:
        product(self.op, dy, self.weight, out, ACCUMULATE if accumulate else STORE)

    def of_parameters(self, dy: Tensor, x: Tensor | None) -> Sequence[Tensor | None]:
        (wants_weight, wants_bias), dweight = self.wanted, None
        if wants_weight:
            assert x is not None
            dweight = self.weight.new_empty(self.weight.shape)
            product(self.op, dy.T, x, dweight)
        return dweight, dy.sum(0) if wants_bias else None
