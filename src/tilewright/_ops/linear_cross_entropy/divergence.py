"""The divergence of a student's head from a teacher's, so that the full logits of neither exist."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._kernels.cross_entropy import Formula, new_losses, take_rows
from tilewright._ops.linear_cross_entropy import reference
from tilewright._ops.linear_cross_entropy.chunks import (
    Head,
    Logits,
    check_chunk_size,
    check_cooled,
    check_head,
    float16_grad_scale,
    sweep,
    wanted_gradients,
)
from tilewright._ops.linear_cross_entropy.counted import Counted, gather, scatter
from tilewright._ops.linear_cross_entropy.primitives import product_flops, round_gradients, scale_sums
from tilewright._runtime import checks
from tilewright._runtime.layout import product_dtype
from tilewright._runtime.primitive import mark_constant, primitive, wants_gradients
from tilewright._runtime.registry import Op

_OP = "linear_divergence"
LINEAR_DIVERGENCE = Op(_OP, str(__package__), reference.linear_divergence, vendor_part="products")

_TENSORS = (
    "Tensor input, Tensor linear_weight, Tensor? bias, Tensor teacher_input, Tensor teacher_weight,"
    " Tensor? teacher_bias, Tensor? mask"
)
_OPTIONS = (
    "int[] wanted, ScalarType dtype, ScalarType teacher_dtype, int chunk_size, float beta, float scale, float softcap,"
    " float teacher_scale, float teacher_softcap"
)
# The gradient of KL(s‖t) grows with the gap between two log-probabilities. In float16 this leaves room for 4,000.
_REVERSE_KL_ROOM = 16.0


class _Call(NamedTuple):
    """The arguments that both primitives begin with. A cap of 0 is none."""

    input: Tensor
    linear_weight: Tensor
    bias: Tensor | None
    teacher_input: Tensor
    teacher_weight: Tensor
    teacher_bias: Tensor | None
    mask: Tensor | None  # (tokens,), int64
    dlosses: Tensor | None
    wanted: list[int]
    dtype: torch.dtype
    teacher_dtype: torch.dtype
    chunk_size: int
    beta: float
    scale: float
    softcap: float
    teacher_scale: float
    teacher_softcap: float


_TENSOR_COUNT = _Call._fields.index("dlosses")


@LINEAR_DIVERGENCE.public
def linear_divergence(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0.5,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    return_entropy: bool = False,
    chunk_size: int | None = None,
) -> Any:
    """Each token's generalised Jensen-Shannon divergence of a student's softmax s from a teacher's t, in float32.

    That is β KL(t‖m) + (1-β) KL(s‖m) with m = β t + (1-β) s; `beta=0` is KL(t‖s) and `beta=1` is KL(s‖t).
    input: (..., H). linear_weight: (V, H). teacher_input: (..., H'). teacher_weight: (V, H'). Each head's logits are
    scaled, capped, then divided by `temperature`. mask: (...), 0 for the tokens that give 0 and that the products and
    the mean skip. With `return_entropy` the result is (divergence, the student's entropy at each token). Neither that
    entropy nor the teacher has a gradient.
    """
    check_head(_OP, input, linear_weight, linear_bias)
    checks.floating(_OP, "teacher_input", teacher_input, input, 1)
    chunk, tokens, classes = check_chunk_size(_OP, chunk_size), input.shape[:-1], linear_weight.shape[0]
    checks.shape(_OP, "teacher_input", teacher_input, (*tokens, teacher_input.shape[-1]))
    checks.shaped(_OP, "teacher_weight", teacher_weight, input, (classes, teacher_input.shape[-1]))
    if teacher_bias is not None:
        checks.shaped(_OP, "teacher_bias", teacher_bias, input, (classes,))
    _check_mask(mask, input)
    checks.one_of(_OP, "reduction", reduction, checks.REDUCTIONS)
    cooling = 1 / checks.positive(_OP, "temperature", temperature)
    constants = (
        checks.number(_OP, "beta", beta, 0.0, 1.0),
        check_cooled(_OP, "logit_scale", logit_scale, cooling),
        0.0 if softcap is None else check_cooled(_OP, "softcap", softcap, cooling),
        check_cooled(_OP, "teacher_logit_scale", teacher_logit_scale, cooling),
        0.0 if teacher_softcap is None else check_cooled(_OP, "teacher_softcap", teacher_softcap, cooling),
    )

    route = LINEAR_DIVERGENCE.choose(
        input, linear_weight, linear_bias, teacher_input, teacher_weight, teacher_bias, mask
    )
    if route.fallback:
        options: dict[str, Any] = {"beta": beta, "temperature": temperature, "mask": mask, "reduction": reduction}
        options |= {"linear_bias": linear_bias, "logit_scale": logit_scale, "softcap": softcap}
        options |= {"teacher_bias": teacher_bias, "teacher_logit_scale": teacher_logit_scale}
        options |= {"teacher_softcap": teacher_softcap, "return_entropy": return_entropy}
        return route.fallback(input, linear_weight, teacher_input, teacher_weight, **options)

    mask, teacher_input = mask if mask is None else (mask != 0).reshape(-1).long(), teacher_input.detach()
    if (rows := Counted(mask).rows(input)) is not None:
        input, teacher_input, mask = gather(rows, input), gather(rows, teacher_input), None
    student = input, linear_weight, linear_bias
    teacher = teacher_input, teacher_weight.detach(), teacher_bias if teacher_bias is None else teacher_bias.detach()
    wanted = [0, 0, 0] if reduction == "none" else wants_gradients(*student)
    products = product_dtype(input), product_dtype(teacher_input), chunk
    loss, entropy, *_ = forward(route, *student, *teacher, mask, wanted, *products, *constants, reduction != "none")
    if reduction == "none":
        loss = scatter(rows, loss, tokens)
    elif reduction == "mean":
        loss = loss / (max(entropy.numel(), 1) if mask is None else mask.sum().clamp_min(1))
    return (loss, scatter(rows, entropy, tokens)) if return_entropy else loss


def _check_mask(mask: Any, input: Tensor) -> None:
    if mask is None:
        return
    if not isinstance(mask, Tensor) or mask.layout is not torch.strided or mask.is_complex():
        raise TypeError(f"{_OP}: mask must be a dense tensor of booleans or real numbers; got {checks.describe(mask)}")
    if mask.device != input.device:
        raise ValueError(f"{_OP}: mask must be on {input.device}; got one on {mask.device}")
    checks.shape(_OP, "mask", mask, input.shape[:-1])


def _sweep(kernels: Any, call: _Call) -> tuple[Head, Tensor, Tensor, Tensor | None, tuple[Any, ...]]:
    """The student's head, each token's divergence and entropy, a scale, and the wanted gradients times that scale."""
    head = Head(call.input, call.linear_weight, call.bias, call.dtype, call.chunk_size)
    teacher = Head(call.teacher_input, call.teacher_weight, call.teacher_bias, call.teacher_dtype, call.chunk_size)
    losses, entropy = (new_losses(call.input, *call.input.shape[:-1]) for _ in range(2))
    dlosses = call.dlosses if call.dlosses is None else call.dlosses.reshape(-1).contiguous()
    mask = call.mask if call.mask is None else call.mask.contiguous()
    grad_scale = None
    if any(call.wanted) and call.dtype == torch.float16:
        steepest = losses.new_full((), call.scale * (_REVERSE_KL_ROOM if call.beta == 1 else 1))
        grad_scale = float16_grad_scale(head, Formula(0), dlosses, steepest)
    constants = call.beta, call.scale, call.softcap, call.teacher_scale, call.teacher_softcap
    source = None

    def visit(logits: Tensor, chunk: slice) -> None:
        nonlocal source
        source = source or Logits(_OP, teacher, logits.shape[0])
        per_row = take_rows(mask, chunk), take_rows(dlosses, chunk), losses.view(-1)[chunk], entropy.view(-1)[chunk]
        kernels.divergence_rows(logits, source.of(chunk), *per_row, grad_scale, any(call.wanted), *constants)

    return head, losses, entropy, grad_scale, sweep(_OP, kernels, head, call.wanted, visit)


def _forward_call(arguments: tuple[Any, ...]) -> _Call:
    return _Call._make((*arguments[:_TENSOR_COUNT], None, *arguments[_TENSOR_COUNT:-1]))


def _gradient_flops(call: _Call) -> int:
    want_dinput, want_dweight, _ = call.wanted
    return product_flops(call.input, call.linear_weight, want_dinput + want_dweight)


def _forward_flops(*arguments: Any) -> int:
    call = _forward_call(arguments)
    heads = (call.input, call.linear_weight), (call.teacher_input, call.teacher_weight)
    return sum(product_flops(*head, 1) for head in heads) + _gradient_flops(call)


@primitive(
    f"linear_divergence({_TENSORS}, {_OPTIONS}, bool summed) -> (Tensor, Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
    flops=_forward_flops,
)
def forward(kernels: Any, *arguments: Any) -> tuple[Any, ...]:
    """The divergences or their sum, the entropies, a factor, and float32 sums that it turns into the gradients."""
    _, losses, entropy, grad_scale, sums = _sweep(kernels, _forward_call(arguments))
    *_, summed = arguments
    factor = losses.new_ones(()) if grad_scale is None else 1 / grad_scale
    return losses.sum() if summed else losses, entropy, factor, *sums


@primitive(
    f"linear_divergence_backward({_TENSORS}, Tensor dlosses, {_OPTIONS}) -> (Tensor?, Tensor?, Tensor?)",
    flops=lambda *arguments: _gradient_flops(_Call(*arguments)),  # PyTorch would have kept the logits
)
def backward(kernels: Any, *arguments: Any) -> tuple[Any, ...]:
    head, _, _, grad_scale, sums = _sweep(kernels, _Call(*arguments))
    return round_gradients(kernels, head, sums, grad_scale)


def _save(ctx: Any, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> tuple[Any, ...]:
    _wanted, *ctx.options, ctx.summed = arguments[_TENSOR_COUNT:]
    _loss, entropy, factor, *sums = results
    mark_constant(ctx, entropy, factor, *sums)
    return (factor, *sums, *arguments[: len(sums)]) if ctx.summed else arguments[:_TENSOR_COUNT]


def _backward(ctx: Any, saved: tuple[Any, ...], dloss: Tensor, *unused: Any) -> tuple[Any, ...]:
    if ctx.summed:
        return scale_sums(ctx, saved, dloss)
    return backward(ctx.route, *saved, dloss, list(map(int, wanted_gradients(ctx))), *ctx.options)


forward.differentiate(_save, _backward)
