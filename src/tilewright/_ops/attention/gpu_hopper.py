"""Launches attention's Hopper kernels: 16-bit heads of up to 128, with a band and a soft cap, padded or packed."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout

from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.hopper.gluon import Descriptor
from tilewright._ops.attention import gpu_hopper_backward, gpu_hopper_forward
from tilewright._ops.attention.gpu_hopper_pipeline import BLOCK, HALF, PACKED_END
from tilewright._ops.attention.gpu_plans import plan_tiles
from tilewright._ops.attention.gpu_tiles import tile_order
from tilewright._ops.attention.primitives import Rules
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import target_of


class Tuning(NamedTuple):
    step: int
    stages: int


# By padded head size.
FORWARD = {64: Tuning(128, 3), 128: Tuning(128, 2)}
QUERIES = {64: Tuning(128, 3), 128: Tuning(128, 2)}
KEYS = {64: Tuning(128, 3), 128: Tuning(64, 2)}
CAPPED = Tuning(64, 4)  # backward with a soft cap holds its derivative too

_layout = functools.cache(NVMMASharedLayout)


def _describe(tensors: tuple[Tensor, ...], rows: int, width: int, packed: bool) -> list[Descriptor]:
    """Descriptors that move `rows` rows of one head.

    A packed tensor gets two leading axes that move its rows so that any sequence ends at PACKED_END, where TMA checks
    bounds. The second steps a row at a time; PACKED_END steps of the first wrap around to minus that many rows.
    """
    if not packed:
        return [Descriptor(x, x.shape, x.stride(), [1, 1, rows, width], _layout(128, 16, 4)) for x in tensors]
    descriptors: list[Descriptor] = []
    for x in tensors:
        (_, heads, _, size), (_, head, row, _), end = x.shape, x.stride(), PACKED_END.value
        shape, strides = (0x7FFF0000, 0x7FFF0000, heads, end, size), (2**64 // end - row, row, head, row, 1)
        descriptors.append(Descriptor(x, shape, strides, [1, 1, 1, rows, width], _layout(128, 16, 5)))
    return descriptors


def _launch(
    kernel: Any, tuning: Tuning, operands: tuple[Any, ...], counter: Tensor, work: tuple[Any, ...], rules: Rules
) -> None:
    _, _, all_heads, blocks, _, _, length, other_length = work
    launch = launcher(kernel, STAGES=tuning.stages, num_warps=4, maxnreg=168)
    grid = (min(all_heads * blocks, target_of(counter).cores),)
    launch(grid, *operands, rules.scale, rules.softcap or None, counter, *work, *rules.limits(length, other_length))


def _query_work(q: Tensor, k: Tensor, bounds: tuple[Any, Any], rules: Rules, *results: Any) -> tuple[Any, ...]:
    (batch, heads, queries, width), (_, kv_heads, keys, _) = q.shape, k.shape
    plan, blocks, group = None, ceil_div(queries, BLOCK.value), heads // kv_heads
    if bounds[0] is not None:
        plan = plan_tiles((bounds[0], queries, rules.max_q), (bounds[1], keys, rules.max_k), 1, BLOCK.value, *results)
        blocks = plan.shape[0]
    return plan, *tile_order(batch, heads, blocks, rules.max_k * width * 4 // group), group, queries, keys


def _key_work(q: Tensor, k: Tensor, bounds: tuple[Any, Any], rules: Rules, *results: Any) -> tuple[Any, ...]:
    (batch, heads, queries, width), (_, kv_heads, keys, _) = q.shape, k.shape
    plan, blocks, group = None, ceil_div(keys, BLOCK.value), heads // kv_heads
    if bounds[0] is not None:
        plan = plan_tiles((bounds[1], keys, rules.max_k), (bounds[0], queries, rules.max_q), 1, BLOCK.value, *results)
        blocks = plan.shape[0]
    return plan, *tile_order(batch, kv_heads, blocks, rules.max_q * width * 4 * group), group, keys, queries


def _padded_width(q: Tensor, v: Tensor) -> int:
    return 64 if max(q.shape[3], v.shape[3]) <= 64 else 128


def forward(q: Tensor, k: Tensor, v: Tensor, bounds: tuple[Any, Any], out: Tensor, lse: Tensor, rules: Rules) -> None:
    width, packed = _padded_width(q, v), bounds[0] is not None
    tuning = FORWARD[width]
    own, result = _describe((q, out), HALF.value, width, packed)
    operands = (own, *_describe((k, v), tuning.step, width, packed), result, lse)
    work = _query_work(q, k, bounds, rules, out, None, lse)
    _launch(gpu_hopper_forward.forward, tuning, operands, lse.new_zeros(1, dtype=torch.int32), work, rules)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: tuple[Any, Any],
    saved: tuple[Any, ...],
    grads: tuple[Tensor, ...],
    rules: Rules,
) -> None:
    (dout, dlse, out, lse), (dq, dk, dv) = saved, grads
    width, packed = _padded_width(q, v), bounds[0] is not None
    work = _query_work(q, k, bounds, rules, dq)
    plan, heads, all_heads, blocks = work[:4]
    statistics, counters = lse.new_empty(2 * all_heads * blocks * BLOCK.value), lse.new_empty(8, dtype=torch.int32)
    rows = ((x, *x.stride()[:3]) for x in (out, dout))
    prepare = launcher(gpu_hopper_backward.prepare, DV=v.shape[3], num_warps=8)
    prepare((all_heads * blocks,), statistics, counters, *rows, lse, dlse, plan, heads, all_heads, blocks, q.shape[2])

    tuning = CAPPED if rules.softcap else QUERIES[width]
    *own, result = _describe((q, dout, dq), HALF.value, width, packed)
    operands = (*own, *_describe((k, v), tuning.step, width, packed), result, statistics)
    _launch(gpu_hopper_backward.query_gradient, tuning, operands, counters, work, rules)

    tuning = CAPPED if rules.softcap and width == 64 else KEYS[width]
    own, results = (_describe(pair, HALF.value, width, packed) for pair in ((k, v), (dk, dv)))
    columns = Descriptor(statistics, list(statistics.shape), [1], [tuning.step], _layout(0, 32, 1))
    operands = (*own, *_describe((q, dout), tuning.step, width, packed), *results, columns, blocks)
    _launch(
        gpu_hopper_backward.key_gradients, tuning, operands, counters[4:], _key_work(q, k, bounds, rules, dk, dv), rules
    )
