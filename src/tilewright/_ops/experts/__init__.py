"""Grouped matrix products and mixtures of SwiGLU experts."""

from torch import Tensor

from tilewright._kernels.product.operands import cast
from tilewright._ops.experts import reference
from tilewright._ops.experts.grouped import product_forward
from tilewright._ops.experts.reference import LowRank
from tilewright._ops.experts.swiglu import swiglu_forward
from tilewright._runtime import checks
from tilewright._runtime.layout import product_dtype
from tilewright._runtime.primitive import wants_gradients
from tilewright._runtime.registry import Op, Route

__all__ = ["grouped_matmul", "grouped_swiglu", "moe_swiglu"]

GROUPED_MATMUL = Op("grouped_matmul", __name__, reference.grouped_matmul, matrix_units=True)
GROUPED_SWIGLU = Op("grouped_swiglu", __name__, reference.grouped_swiglu, matrix_units=True)
MOE_SWIGLU = Op("moe_swiglu", __name__, reference.moe_swiglu, matrix_units=True)
LORA_MOE_SWIGLU = Op("lora_moe_swiglu", __name__, reference.lora_moe_swiglu, matrix_units=True)
LORA_MOE_SWIGLU.internal = True

_MOST_ROWS = 2**31 - 2**16  # row numbers are 32-bit, with room for a last tile
_NO_UPDATE = LowRank(None, None)  # type: ignore[arg-type]


@GROUPED_MATMUL.public
def grouped_matmul(x: Tensor, weights: Tensor, group_sizes: Tensor) -> Tensor:
    """Each run of consecutive rows of `x` times its own matrix: (T, N).

    x: (T, K). weights: (E, K, N), of any strides. group_sizes: (E,) integers that add up to T, on `x`'s device.
    """
    op = "grouped_matmul"
    _check_input(op, x)
    _check_weights(op, "weights", weights, x, None, x.shape[1])
    _check_sizes(op, group_sizes, weights)
    dtype = product_dtype(x)
    x, weights = cast(op, "x", x, dtype), cast(op, "weights", weights, dtype)
    route = GROUPED_MATMUL.choose(x, weights, group_sizes, unsupported=_too_many(x.shape[0]))
    if route.fallback:
        return route.fallback(x, weights, group_sizes)
    return product_forward(route, x, weights, group_sizes)


@GROUPED_SWIGLU.public
def grouped_swiglu(x: Tensor, w_gate: Tensor, w_up: Tensor | None, w_down: Tensor, group_sizes: Tensor) -> Tensor:
    """`(silu(x @ w_gate[e]) * (x @ w_up[e])) @ w_down[e]` for each run `e` of consecutive rows: (T, N).

    x: (T, K). w_gate, w_up: (E, K, I), or w_gate (E, K, 2 I) as [gate | up] and `w_up=None`. w_down: (E, I, N).
    Weights may have any strides. group_sizes: (E,) integers that add up to T, on `x`'s device.
    """
    x, w_gate, w_up, w_down = _swiglu_operands("grouped_swiglu", x, w_gate, w_up, w_down)
    _check_sizes("grouped_swiglu", group_sizes, w_gate)
    route = GROUPED_SWIGLU.choose(x, w_gate, w_up, w_down, group_sizes, unsupported=_too_many(x.shape[0]))
    if route.fallback:
        return route.fallback(x, w_gate, w_up, w_down, group_sizes)
    return _swiglu(route, x, w_gate, w_up, w_down, None, group_sizes)


@MOE_SWIGLU.public
def moe_swiglu(
    x: Tensor, w_gate: Tensor, w_up: Tensor | None, w_down: Tensor, expert_ids: Tensor, expert_weights: Tensor
) -> Tensor:
    """For each token, the sum of its chosen experts' SwiGLU outputs times `expert_weights`: (T, N).

    x and the weights are as in `grouped_swiglu`. expert_ids: (T, top_k) integers below E. expert_weights: (T, top_k).
    """
    op = "moe_swiglu"
    x, w_gate, w_up, w_down = _swiglu_operands(op, x, w_gate, w_up, w_down)
    _check_routing(op, expert_ids, expert_weights, x)
    route = MOE_SWIGLU.choose(
        x, w_gate, w_up, w_down, expert_ids, expert_weights, unsupported=_too_many(expert_ids.numel())
    )
    if route.fallback:
        return route.fallback(x, w_gate, w_up, w_down, expert_ids, expert_weights)
    return _swiglu(route, x, w_gate, w_up, w_down, expert_weights, expert_ids)


@LORA_MOE_SWIGLU.public
def lora_moe_swiglu(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: LowRank | None,
    down: LowRank | None,
) -> Tensor:
    """`moe_swiglu` as if `gate_up` and `down` had been added to their weights. Patched models call it."""
    op = "lora_moe_swiglu"
    x, w_gate_up, _, w_down = _swiglu_operands(op, x, w_gate_up, None, w_down)
    _check_routing(op, expert_ids, expert_weights, x)
    first, second = _update(op, "gate_up", gate_up, w_gate_up), _update(op, "down", down, w_down)
    tensors = x, w_gate_up, w_down, expert_weights, first.a, first.b, second.a, second.b
    route = LORA_MOE_SWIGLU.choose(*tensors, expert_ids, unsupported=_too_many(expert_ids.numel()))
    if route.fallback:
        return route.fallback(x, w_gate_up, w_down, expert_ids, expert_weights, gate_up, down)
    return _swiglu(route, x, w_gate_up, None, w_down, expert_weights, expert_ids, first, second)


def _update(op: str, name: str, update: LowRank | None, weights: Tensor) -> LowRank:
    if update is None:
        return _NO_UPDATE
    (a, b, scale), (experts, size_k, columns) = update, weights.shape
    _check_weights(op, f"{name}.a", a, weights, experts, size_k)
    checks.shaped(op, f"{name}.b", b, weights, (experts, a.shape[2], columns))
    return LowRank(a, b, checks.number(op, f"{name}.scale", scale))


def _swiglu(
    route: Route,
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor | None,
    w_down: Tensor,
    scales: Tensor | None,
    routing: Tensor,
    first: LowRank = _NO_UPDATE,
    second: LowRank = _NO_UPDATE,
) -> Tensor:
    tensors = x, w_gate, w_up, w_down, scales, first.a, first.b, second.a, second.b
    return swiglu_forward(route, *tensors, routing, first.scale, second.scale, any(wants_gradients(*tensors)))[0]


def _too_many(rows: int) -> str:
    return "there are 2^31 rows or more" if rows > _MOST_ROWS else ""


def _check_input(op: str, x: Tensor) -> None:
    checks.floating(op, "x", x)
    if x.ndim != 2:
        raise ValueError(f"{op}: x must have shape (T, K); got {tuple(x.shape)}")


def _check_weights(op: str, name: str, weights: Tensor, x: Tensor, experts: int | None, size_k: int) -> None:
    checks.floating(op, name, weights, x)
    shape = weights.shape
    if len(shape) != 3 or shape[1] != size_k or shape[0] == 0 or (experts is not None and shape[0] != experts):
        raise ValueError(f"{op}: {name} must have shape ({experts or 'E > 0'}, {size_k}, N); got {tuple(shape)}")


def _check_sizes(op: str, group_sizes: Tensor, weights: Tensor) -> None:
    checks.indices(op, "group_sizes", group_sizes, weights)
    checks.shape(op, "group_sizes", group_sizes, weights.shape[:1])


def _check_routing(op: str, expert_ids: Tensor, expert_weights: Tensor, x: Tensor) -> None:
    checks.indices(op, "expert_ids", expert_ids, x)
    if expert_ids.ndim != 2 or expert_ids.shape[0] != x.shape[0]:
        raise ValueError(f"{op}: expert_ids must have shape ({x.shape[0]}, top_k); got {tuple(expert_ids.shape)}")
    checks.shaped(op, "expert_weights", expert_weights, x, expert_ids.shape)


def _swiglu_operands(
    op: str, x: Tensor, w_gate: Tensor, w_up: Tensor | None, w_down: Tensor
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """The four tensors, checked and in the product's dtype."""
    _check_input(op, x)
    _check_weights(op, "w_gate", w_gate, x, None, x.shape[1])
    experts, _, width = w_gate.shape
    if w_up is not None:
        checks.shaped(op, "w_up", w_up, x, w_gate.shape)
    elif width % 2:
        raise ValueError(f"{op}: w_gate must have an even last axis when w_up is None; got {tuple(w_gate.shape)}")
    _check_weights(op, "w_down", w_down, x, experts, width // 2 if w_up is None else width)
    dtype = product_dtype(x)
    w_up = w_up if w_up is None else cast(op, "w_up", w_up, dtype)
    return cast(op, "x", x, dtype), cast(op, "w_gate", w_gate, dtype), w_up, cast(op, "w_down", w_down, dtype)
