"""PyTorch's own norms and linear layer, in any model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parameter import is_lazy

from tilewright import nn
from tilewright._fused.projection import Dense
from tilewright._models import float8
from tilewright._models.fallback import or_stock
from tilewright._models.projections import as_linear, unusable_weight
from tilewright._models.quantized_weight import PackedWeight, is_matrix
from tilewright._models.swapping import Forward, Role, Settings, StandIn, with_globals
from tilewright._ops.matmul import linear, prefers_our_linear
from tilewright._runtime.checks import FLOAT_DTYPES
from tilewright._runtime.registry import PLAIN_TYPES
from tilewright._runtime.torch_internals import parameter_of

_NORMS: dict[str, Forward] = {
    "rms_norm": nn.RMSNorm.forward,
    "layer_norm": nn.LayerNorm.forward,
    "group_norm": nn.GroupNorm.forward,
}


def _is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in FLOAT_DTYPES and x.layout is torch.strided and not x.is_nested


@dataclass(frozen=True)
class TorchNorm(Role):
    op: str

    def ops(self, module: Any) -> tuple[str, ...]:
        return (self.op,)

    def build(self, stock: Forward) -> Forward:
        ours = _NORMS[self.op]

        def forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
            inputs = (*args, *kwargs.values())
            if len(inputs) == 1 and _is_dense(inputs[0]):
                return or_stock(ours, stock, module, *inputs)
            return stock(module, *args, **kwargs)

        return forward


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Tensor:
    return _NORMS["rms_norm"](_Affine(normalized_shape, weight, None, eps), input)


def _layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    return _NORMS["layer_norm"](_Affine(normalized_shape, weight, bias, eps), input)


class _Affine(NamedTuple):
    normalized_shape: Any
    weight: Tensor | None
    bias: Tensor | None
    eps: float | None


FUNCTIONAL_NORMS: dict[str, Forward] = {"rms_norm": _rms_norm, "layer_norm": _layer_norm}


@dataclass(frozen=True)
class FunctionalNorm(Role):
    """A norm that calls `torch.nn.functional`'s. It runs as written, and finds ours under that module's `alias`."""

    op: str
    alias: str

    def ops(self, module: Any) -> tuple[str, ...]:
        return (self.op,)

    def build(self, stock: Forward) -> Forward:
        def norm(*args: Any, **kwargs: Any) -> Tensor:
            theirs = getattr(F, self.op)
            dense = args and _is_dense(args[0])
            return or_stock(FUNCTIONAL_NORMS[self.op], theirs, *args, **kwargs) if dense else theirs(*args, **kwargs)

        return with_globals(stock, **{self.alias: StandIn(F, **{self.op: norm})})


@dataclass(frozen=True)
class Linear(Role):
    transposed: bool = False  # as in GPT-2's Conv1D

    def ops(self, module: Any) -> tuple[str, ...]:
        return ("linear",)

    def float8_shapes(self, module: Any) -> list[tuple[int, ...]]:
        weight = getattr(module, "weight", None)
        return [weight.shape] if isinstance(weight, Tensor) and not is_lazy(weight) and weight.ndim == 2 else []

    def note(self, module: Any, settings: Settings) -> str:
        if not settings.float8_rows:
            return ""
        packed = " Under torch.compile, packed layers do not run in float8." * (type(module.weight) is PackedWeight)
        return float8.note_on(module.weight, settings) + packed

    def describe(self, module: Any, settings: Settings) -> str:
        op = "float8_linear" if settings.float8_rows else "linear"
        if is_matrix(module.weight, transposed=self.transposed):
            return f"{op}, on its {module.weight.quantized().format} weight"
        if settings.float8_rows:
            return op
        if module.weight.is_meta or prefers_our_linear(module.weight):
            return "linear, on the CPUs, dtypes and sizes where ours is faster"
        return "PyTorch's product, which is the faster for this CPU, dtype and size"

    def obstacle(self, module: Any, settings: Settings) -> str:
        weight: Any = getattr(module, "weight", None)  # compressed-tensors makes it at the model's first call
        if is_matrix(weight, transposed=self.transposed):
            return super().obstacle(module, settings)
        if obstacle := super().obstacle(module, settings) or unusable_weight(module, weight):
            return obstacle
        on_host = weight.is_cpu or weight.is_meta
        return "" if on_host or settings.float8_rows else "the vendor's product is faster on this device"

    def build(self, stock: Forward) -> Forward:
        def forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
            if module.__dict__["_tilewright"].float8_rows and len(inputs := (*args, *kwargs.values())) == 1:
                result = float8.call_in_float8(module, as_linear(module, self.transposed), inputs[0], stock)
                if result is not None:
                    return result
            weight = parameter_of(module, "weight")
            if is_matrix(weight, transposed=self.transposed) and len(args) == 1 and not kwargs:
                return PackedWeight.project(weight, args[0], parameter_of(module, "bias"))
            if type(weight) in PLAIN_TYPES and prefers_our_linear(weight) and _is_dense(weight):
                (x,) = (*args, *kwargs.values())
                weight, bias = weight.T if self.transposed else weight, module.bias
                fitting = _is_dense(x) and x.ndim and Dense(weight, bias).outputs_for(x.shape[-1])
                if fitting and (x.dtype is weight.dtype or torch.is_autocast_enabled("cpu")):
                    return linear(x, weight, bias)
            return stock(module, *args, **kwargs)

        return forward
