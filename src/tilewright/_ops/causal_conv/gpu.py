"""The causal convolution in Triton. A thread keeps a few channels' last inputs in registers, and walks down the tokens.

Nothing in that loop knows of sequences, so packed ones cost what plain ones do. A window is a tuple, oldest first.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._C import Launcher
from tilewright._kernels.gpu.activations import silu_without_division
from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.math import aligned
from tilewright._kernels.gpu.reductions import sum_partials
from tilewright._kernels.norms.gpu_shared import activated, load_parameter
from tilewright._kernels.sequences import check_boundaries
from tilewright._ops.causal_conv.gpu_runs import HEAD, fill_outside, piece_of, sequences_of_run, spoiled
from tilewright._runtime.layout import alignment, ceil_div, next_power_of_2
from tilewright._runtime.targets import Target, target_of


class _Tuning(NamedTuple):
    """For widths up to 4, and aligned rows."""

    threads: int
    thread_bytes: int  # of one token
    step: int  # tokens that are loaded together
    resident_threads: int  # on one core, whichever Triton compiles the kernel
    longest_run: int  # short ones keep the programs near each other in memory, but each adds partial sums to a backward


_FORWARD = {"sm90": _Tuning(128, 8, 16, 512, 32), "default": _Tuning(128, 8, 8, 512, 64)}
_BACKWARD = {"sm90": _Tuning(128, 8, 12, 384, 1024), "default": _Tuning(128, 8, 4, 512, 1024)}
_SHORTEST_RUN = 2 * HEAD.value
_RUN_TIME = ["row_stride", "token_stride", "sequences", "tokens", "channels", "run"]


@triton.jit
def _locate(channels: tl.tensor, run: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's channels, and the index and ends of its run. Neighbours read the same tokens."""
    blocks = tl.cdiv(channels, BLOCK)
    part = (tl.program_id(0) // blocks).to(tl.int64)
    return (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), part, part * run, (part + 1) * run


@triton.jit
def _load_taps(weight: tl.tensor, channel: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    taps = ()
    for tap in tl.static_range(WIDTH):
        taps = taps + (tl.load(weight + channel * WIDTH + tap, inside, 0.0).to(tl.float32),)
    return taps


@triton.jit
def _zeros(like: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    window = ()
    for _ in tl.static_range(WIDTH):
        window = window + (tl.zeros(like.shape, tl.float32),)
    return window


@triton.jit
def _pushed(window: tl.tuple, value: tl.tensor) -> tuple[tl.tensor, ...]:
    kept = ()
    for tap in tl.static_range(1, len(window)):
        kept = kept + (window[tap],)
    return kept + (value,)


@triton.jit
def _window_before(
    token: tl.tensor,
    start: tl.tensor,
    source: tl.tensor,
    token_stride: tl.tensor,
    state: tl.tensor,
    state_strides: tl.tuple,
    sequence: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A window that ends with the WIDTH - 1 inputs before `token`, of a sequence that begins at `start`."""
    # The pointers step, since a wide window's offsets would all be kept in registers.
    window, oldest = _zeros(channel, WIDTH), tl.cast(token, tl.int64) - (WIDTH - 1)
    early = tl.maximum(start - oldest, 0).to(tl.int32)  # how many come from the state
    source += oldest * token_stride
    if state is not None:
        held = (
            state
            + sequence * state_strides[0]
            + (oldest + (WIDTH - 1) - start) * state_strides[1]
            + channel * state_strides[2]
        )
    for tap in tl.static_range(WIDTH - 1):
        value = tl.load(source, inside & (tap >= early), 0.0).to(tl.float32)
        source += token_stride
        if state is not None:
            value = tl.where(tap < early, tl.load(held, inside & (tap < early), 0.0).to(tl.float32), value)
            held += state_strides[1]
        window = _pushed(window, value)
    return window


@triton.jit
def _load_step(
    source: tl.tensor, stride: tl.tensor, done: tl.tensor, count: tl.tensor, inside: tl.tensor, STEP: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """All before the first store, which no load may pass."""
    rows = ()
    source += tl.cast(done, tl.int64) * stride
    for i in tl.static_range(STEP):
        rows = rows + (tl.load(source, inside & (done + i < count), 0.0),)
        source += stride
    return rows


@triton.jit
def _convolved(window: tl.tuple, taps: tl.tuple, total: tl.tensor) -> tl.tensor:
    for tap in tl.static_range(len(taps)):
        total = tl.fma(window[tap], taps[tap], total)
    return total


@triton.jit(do_not_specialize=_RUN_TIME, do_not_specialize_on_alignment=["bounds"])
def tw_causal_conv1d_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    initial: tl.tensor,
    bounds: tl.tensor,
    y: tl.tensor,
    final: tl.tensor,
    initial_strides: tl.tuple,
    row_stride: tl.tensor,
    token_stride: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    run: tl.tensor,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    await_earlier_kernels(False)
    channels, row_stride, token_stride = (
        aligned(channels, ALIGN),
        aligned(row_stride, ALIGN),
        aligned(token_stride, ALIGN),
    )
    channel, _, run_start, run_end = _locate(channels, run, BLOCK)
    inside = channel < channels
    taps, shift = _load_taps(weight, channel, inside, WIDTH), load_parameter(bias, channel, inside, 0.0)
    first, touched, valid = sequences_of_run(bounds, sequences, tokens, run_start, run_end)

    for index in range(touched):
        sequence = first + index
        row, start, end, begin, count, owns = piece_of(bounds, sequence, tokens, run_start, run_end, valid)
        source = x + row * row_stride + channel
        window = _window_before(
            begin, start, source, token_stride, initial, initial_strides, sequence, channel, inside, WIDTH
        )
        if final is not None:
            ending = _window_before(
                end, start, source, token_stride, initial, initial_strides, sequence, channel, inside & owns, WIDTH
            )
            kept = final + sequence * (WIDTH - 1) * channels + channel
            for tap in tl.static_range(1, WIDTH):
                tl.store(kept, spoiled(ending[tap], bounds, valid), inside & owns)
                kept += channels

        for done in range(0, count, STEP):
            values = _load_step(source + begin * token_stride, token_stride, done, count, inside, STEP)
            target = y + (row * tokens + begin + done) * channels + channel
            for i in tl.static_range(STEP):
                window = _pushed(window, values[i].to(tl.float32))
                tl.store(target, activated(_convolved(window, taps, shift), SILU), inside & (done + i < count))
                target += channels
    fill_outside(y + channel, inside, channels, bounds, sequences, tokens, run_start, run_end, valid)


@triton.jit(
    do_not_specialize=[*_RUN_TIME, "dy_row_stride", "dy_token_stride"], do_not_specialize_on_alignment=["bounds"]
)
def tw_causal_conv1d_backward(
    dy: tl.tensor,
    dfinal: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    initial: tl.tensor,
    bounds: tl.tensor,
    dx: tl.tensor,
    dinitial: tl.tensor,
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    initial_strides: tl.tuple,
    dy_row_stride: tl.tensor,
    dy_token_stride: tl.tensor,
    row_stride: tl.tensor,
    token_stride: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    run: tl.tensor,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """An input's gradient is complete WIDTH - 1 tokens after it, so the stores lag the loads by that many.

    What comes out before a sequence's first token is the initial state's gradient.
    """
    await_earlier_kernels(False)
    LAG: tl.constexpr = WIDTH - 1
    channels, row_stride, token_stride = (
        aligned(channels, ALIGN),
        aligned(row_stride, ALIGN),
        aligned(token_stride, ALIGN),
    )
    dy_row_stride, dy_token_stride = aligned(dy_row_stride, ALIGN), aligned(dy_token_stride, ALIGN)
    channel, part, run_start, run_end = _locate(channels, run, BLOCK)
    inside = channel < channels
    taps, shift = _load_taps(weight, channel, inside, WIDTH), load_parameter(bias, channel, inside, 0.0)
    first, touched, valid = sequences_of_run(bounds, sequences, tokens, run_start, run_end)
    dtaps, dshift = _zeros(channel, WIDTH), tl.zeros((BLOCK,), tl.float32)

    for index in range(touched):
        sequence = first + index
        row, start, end, begin, count, owns = piece_of(bounds, sequence, tokens, run_start, run_end, valid)
        source, dy_source = x + row * row_stride + channel, dy + row * dy_row_stride + channel
        used = inside & (end > start)  # what an empty sequence's state holds must reach no sum
        window = _window_before(
            begin, start, source, token_stride, initial, initial_strides, sequence, channel, used, WIDTH
        )
        grads = _zeros(channel, WIDTH)  # before the activation
        reach = tl.minimum(end - begin, count + LAG).to(tl.int32)

        for done in range(0, count + LAG, STEP):
            values = _load_step(source + begin * token_stride, token_stride, done, reach, inside, STEP)
            incoming = _load_step(dy_source + begin * dy_token_stride, dy_token_stride, done, reach, inside, STEP)
            target = dx + (row * tokens + begin + done - LAG) * channels + channel
            for i in tl.static_range(STEP):
                at = done + i
                window = _pushed(window, values[i].to(tl.float32))
                grad = incoming[i].to(tl.float32)
                if SILU:
                    grad *= silu_without_division(_convolved(window, taps, shift))[1]
                grads = _pushed(grads, grad)

                own = tl.where(at < count, grad, 0.0)
                dshift += own
                for tap in tl.static_range(WIDTH):
                    dtaps = _pushed(dtaps, tl.fma(own, window[tap], dtaps[0]))

                result = grad * taps[0]
                for tap in tl.static_range(1, WIDTH):
                    result = tl.fma(grads[LAG - tap], taps[tap], result)
                if dfinal is not None:
                    kept = dfinal + (sequence * LAG + at - reach) * channels + channel
                    result += tl.load(kept, inside & ((at >= reach) & (at < reach + LAG)), 0.0).to(tl.float32)
                tl.store(target, result, inside & ((at >= LAG) & (at < count + LAG)))
                if dinitial is not None:
                    held = dinitial + (sequence * LAG + at) * channels + channel
                    tl.store(held, spoiled(result, bounds, valid), inside & (owns & (at < LAG)))
                target += channels
    fill_outside(dx + channel, inside, channels, bounds, sequences, tokens, run_start, run_end, valid)

    if weight_partials is not None:
        column = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
        tile = dtaps[0][:, None]
        for tap in tl.static_range(1, WIDTH):
            tile = tl.where(column == tap, dtaps[tap][:, None], tile)
        sums = weight_partials + (part * channels + channel[:, None]) * WIDTH + column
        tl.store(sums, spoiled(tile, bounds, valid), inside[:, None] & (column < WIDTH))
    if bias_partials is not None:
        tl.store(bias_partials + part * channels + channel, spoiled(dshift, bounds, valid), inside)


class _Plan(NamedTuple):
    launch: Launcher
    blocks: int  # of channels
    resident_runs: int  # as many as fill the device once
    longest_run: int


@functools.cache
def _plan(
    backward: bool, target: Target, channels: int, width: int, itemsize: int, multiple: int, silu: bool, extras: int
) -> _Plan:
    """`extras` counts the backward's bias and gradients of states, each of which takes registers from the step."""
    tuning = target.pick(_BACKWARD if backward else _FORWARD)
    crowding = next_power_of_2(ceil_div(width, 4))
    per_thread = max(1, min(tuning.thread_bytes // itemsize // crowding, multiple))
    warps = target.warps(min(tuning.threads, next_power_of_2(ceil_div(channels, per_thread))))
    threads = warps * target.wave_size
    launch = launcher(
        tw_causal_conv1d_backward if backward else tw_causal_conv1d_forward,
        WIDTH=width,
        SILU=silu,
        BLOCK=threads * per_thread,
        ALIGN=min(multiple, per_thread),
        STEP=max(2, (tuning.step - 2 * extras) // crowding),
        num_warps=warps,
    )
    blocks = ceil_div(channels, threads * per_thread)
    return _Plan(
        launch, blocks, max(1, target.cores * tuning.resident_threads // threads // blocks), tuning.longest_run
    )


class _Runs(NamedTuple):
    sequences: int
    length: int
    parts: int


def _share_out(plan: _Plan, x: Tensor, cu_seqlens: Tensor | None) -> _Runs:
    """Runs that fill the device a whole number of times."""
    sequences, tokens, _ = x.shape
    places, shortest = sequences * tokens, _SHORTEST_RUN
    if cu_seqlens is not None:
        sequences = len(cu_seqlens) - 1
        shortest = max(shortest, sequences // 16)  # each run reads all the boundaries
    places += sequences * HEAD.value
    waves = max(1, ceil_div(places, plan.resident_runs * plan.longest_run))
    length = max(shortest, ceil_div(places, plan.resident_runs * waves))
    return _Runs(sequences, length, max(1, ceil_div(places, length)))


def _strides(x: Tensor) -> tuple[int, int]:
    """An axis of one element may have any stride, which must not spoil the alignment."""
    return x.stride(0) if x.shape[0] > 1 else 0, x.stride(1) if x.shape[1] > 1 else 0


def _multiple(x: Tensor, *strides: int) -> int:
    """How many channels can be loaded together."""
    return alignment(x.shape[2], *strides) if x.data_ptr() % 16 == 0 else 1


def _inputs(
    x: Tensor, weight: Tensor, bias: Tensor | None, initial: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Any, ...]:
    if cu_seqlens is not None:
        check_boundaries("causal_conv1d", "cu_seqlens", cu_seqlens, x.shape[1])
        cu_seqlens = cu_seqlens.contiguous()
    return x, weight, bias, initial, cu_seqlens


def causal_conv1d_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    y: Tensor,
    final: Tensor | None,
    silu: bool,
) -> None:
    inputs, (channels, width), strides = _inputs(x, weight, bias, initial, cu_seqlens), weight.shape, _strides(x)
    if not channels:
        return
    plan = _plan(False, target_of(x), channels, width, x.itemsize, _multiple(x, *strides), silu, 0)
    runs, held = _share_out(plan, x, cu_seqlens), None if initial is None else initial.stride()
    sizes = (*strides, runs.sequences, x.shape[1], channels, runs.length)
    plan.launch((plan.blocks * runs.parts,), *inputs, y, final, held, *sizes)


def causal_conv1d_backward(
    dy: Tensor,
    dfinal: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    dx: Tensor,
    dweight: Tensor | None,
    dbias: Tensor | None,
    dinitial: Tensor | None,
    silu: bool,
) -> None:
    inputs, (channels, width) = _inputs(x, weight, bias, initial, cu_seqlens), weight.shape
    if not channels:
        return
    strides, extras = (*_strides(dy), *_strides(x)), sum(extra is not None for extra in (bias, dfinal, dinitial))
    multiple = min(_multiple(dy), _multiple(x, *strides))
    plan = _plan(True, target_of(x), channels, width, x.itemsize, multiple, silu, extras)
    runs, held = _share_out(plan, x, cu_seqlens), None if initial is None else initial.stride()
    totals = dweight, dbias
    partials = [t if t is None else x.new_empty((runs.parts, t.numel()), dtype=torch.float32) for t in totals]
    sizes = (*strides, runs.sequences, x.shape[1], channels, runs.length)
    plan.launch((plan.blocks * runs.parts,), dy, dfinal, *inputs, dx, dinitial, *partials, held, *sizes)
    for parts, total in zip(partials, totals, strict=True):
        if parts is not None:
            sum_partials(parts, total, most_parts=plan.resident_runs)
