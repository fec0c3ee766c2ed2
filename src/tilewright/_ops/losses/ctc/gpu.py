"""CTC in Triton; __init__.py explains the table. No sum uses atomics, so the gradient is deterministic."""

import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.math import exp, log1p_unit
from tilewright._kernels.gpu.reductions import reduce_loss
from tilewright._ops.losses.ctc.batch import bad_labels
from tilewright._ops.losses.gpu_functions import MEAN, NONE, mean_count
from tilewright._runtime import checks
from tilewright._runtime.layout import ceil_div, next_power_of_2
from tilewright._runtime.targets import target_of

_MOST_STATES = {"default": 512}  # pairs of states that a scan holds at once, one for each thread
_FRAMES = {"default": 4}  # a program of the gradient
_LOG_ZERO = tl.constexpr(float("-inf"))
_RUN_TIME = ["frames", "width", "blank", "zero_infinity", "averages"]


@triton.jit
def _log_add_exp(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b) + log1p_unit(exp(tl.where(a == b, 0.0, -tl.abs(a - b))))


@triton.jit
def _lengths(
    input_lengths: tl.tensor, target_lengths: tl.tensor, n: tl.tensor, frames: tl.tensor, width: tl.tensor
) -> tuple:
    """A sample's two lengths, made safe, and 0, or NaN if they were not."""
    duration, length = tl.load(input_lengths + n), tl.load(target_lengths + n)
    valid = (duration >= 0) & (duration <= frames) & (length >= 0) & (length <= width)
    return (
        tl.where(valid, duration, 0).to(tl.int32),
        tl.where(valid, length, 0).to(tl.int32),
        tl.where(valid, 0.0, float("nan")),
    )


@triton.jit
def _label(
    labels: tl.tensor, state: tl.tensor, length: tl.tensor, reverse: tl.tensor, classes: tl.tensor, blank: tl.tensor
) -> tuple:
    """A state's class, whether it can be read, and its emission if not: NaN for a bad label."""
    exists = (state >= 0) & (state < length)
    label = tl.load(labels + tl.where(reverse, length - 1 - state, state), exists, -1)
    return label, (label >= 0) & (label < classes) & (label != blank), tl.where(exists, float("nan"), _LOG_ZERO)


@triton.jit
def _emissions(
    origin: tl.tensor,
    stride: tl.tensor,
    step: tl.tensor,
    duration: tl.tensor,
    label: tl.tensor,
    readable: tl.tensor,
    AHEAD: tl.constexpr,
) -> tuple:
    values = ()
    for k in tl.static_range(AHEAD):
        values = values + (tl.load(origin + (step + k) * stride + label, readable & (step + k < duration), 0.0),)
    return values


@triton.jit(do_not_specialize=[*_RUN_TIME, "frame_stride", "sample_stride", "classes", "pitch"])
def tw_ctc_loss_scan(
    log_probs: tl.tensor,
    targets: tl.tensor,
    input_lengths: tl.tensor,
    target_lengths: tl.tensor,
    table: tl.tensor,
    losses: tl.tensor,
    frame_stride: tl.tensor,
    sample_stride: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
    classes: tl.tensor,
    pitch: tl.tensor,
    blank: tl.tensor,
    zero_infinity: tl.tensor,
    averages: tl.tensor,
    BLOCK: tl.constexpr,
    AHEAD: tl.constexpr,
    CHUNKED: tl.constexpr,
) -> None:
    """One direction of one sample. A long target is scanned in chunks of BLOCK states, one after another.

    The halo is the last label state of the chunk before.
    The steps are a chain of latencies, so emissions are loaded AHEAD steps before their turn.
    """
    n, reverse, lane = tl.program_id(0).to(tl.int64), tl.program_id(1) == 1, tl.arange(0, BLOCK)
    duration, length, poison = _lengths(input_lengths, target_lengths, n, frames, width)
    table += (n * tl.num_programs(1) + tl.program_id(1)) * (frames + 1) * 2 * pitch
    origin = log_probs + n * sample_stride + tl.where(reverse, duration - 1, 0).to(tl.int64) * frame_stride
    stride, labels = tl.where(reverse, -frame_stride, frame_stride).to(tl.int64), targets + n * width

    for first in range(0, pitch, BLOCK):
        state = first + lane
        label, readable, otherwise = _label(labels, state, length, reverse, classes, blank)
        may_skip = label != _label(labels, state - 1, length, reverse, classes, blank)[0]
        halo_label, halo_readable, halo_otherwise = _label(labels, first - 1, length, reverse, classes, blank)
        at_blank, at_label, halo = (
            tl.where(state == 0, 0.0, _LOG_ZERO),
            tl.full((BLOCK,), _LOG_ZERO, tl.float32),
            _LOG_ZERO,
        )
        next_labels = _emissions(origin, stride, 0, duration, label, readable, AHEAD)
        next_blanks = _emissions(origin, stride, 0, duration, blank, True, AHEAD)
        for start in range(0, frames + 1, AHEAD):
            label_emissions, blank_emissions = next_labels, next_blanks
            next_labels = _emissions(origin, stride, start + AHEAD, duration, label, readable, AHEAD)
            next_blanks = _emissions(origin, stride, start + AHEAD, duration, blank, True, AHEAD)
            if CHUNKED:
                halo_emissions = _emissions(origin, stride, start, duration, halo_label, halo_readable, AHEAD)
            for k in tl.static_range(AHEAD):
                states, live = table + tl.cast(start + k, tl.int64) * 2 * pitch, start + k <= frames
                previous = tl.where(lane == 0, halo, tl.gather(at_label, tl.maximum(lane - 1, 0), 0))
                into_blank = _log_add_exp(at_blank, previous)
                into_label = _log_add_exp(at_label, tl.where(may_skip, into_blank, at_blank))
                tl.store(states + state, into_blank, live & (state < pitch))
                tl.store(states + pitch + state, into_label, live & (state < pitch))
                at_blank = into_blank + blank_emissions[k].to(tl.float32)
                at_label = into_label + tl.where(readable, label_emissions[k].to(tl.float32), otherwise)
                if CHUNKED:
                    halo = tl.load(states + pitch + first - 1, live & (first > 0), _LOG_ZERO)
                    halo += tl.where(halo_readable, halo_emissions[k].to(tl.float32), halo_otherwise)
        tl.debug_barrier()

    if tl.program_id(1) == 0:
        loss = poison - tl.load(table + duration.to(tl.int64) * 2 * pitch + length)
        loss = tl.where((zero_infinity != 0) & (loss == -_LOG_ZERO), 0.0, loss)
        tl.store(losses + n, tl.div_rn(loss, tl.maximum(length * averages, 1).to(tl.float32)))


@triton.jit
def _posterior(
    alpha: tl.tensor, beta: tl.tensor, emission: tl.tensor, log_likelihood: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """The probability of the paths through each state."""
    return tl.where(inside, exp(tl.load(alpha, inside) - log_likelihood + tl.load(beta, inside) + emission), 0.0)


@triton.jit(do_not_specialize=[*_RUN_TIME, "samples", "grad_stride"])
def tw_ctc_loss_backward(
    log_probs: tl.tensor,
    sorted_labels: tl.tensor,
    order: tl.tensor,
    input_lengths: tl.tensor,
    target_lengths: tl.tensor,
    table: tl.tensor,
    grad: tl.tensor,
    result: tl.tensor,
    frame_stride: tl.tensor,
    sample_stride: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
    classes: tl.tensor,
    pitch: tl.tensor,
    blank: tl.tensor,
    zero_infinity: tl.tensor,
    averages: tl.tensor,
    samples: tl.tensor,
    grad_stride: tl.tensor,
    FRAMES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A few frames of one sample: each class's probability, less that of the paths through it."""
    n, lane = (tl.program_id(0) % samples).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    t = (tl.program_id(0) // samples).to(tl.int64) * FRAMES + tl.arange(0, FRAMES)[:, None]
    duration, length, poison = _lengths(input_lengths, target_lengths, n, frames, width)
    table += n * 4 * (frames + 1) * pitch
    alpha, beta = table + t * 2 * pitch, table + (frames + duration - t) * 2 * pitch
    log_likelihood = tl.load(table + duration.to(tl.int64) * 2 * pitch + length)
    live = (t < duration) & ((zero_infinity == 0) | (log_likelihood != _LOG_ZERO))
    scale = tl.load(grad + n * grad_stride) / tl.where(
        averages != 0, samples * tl.maximum(length, 1).to(tl.float32), 1.0
    )
    frame, gradient = log_probs + t * frame_stride + n * sample_stride, result + (t * samples + n) * classes
    sorted_labels, order = sorted_labels + n * width, order + n * width

    blank_emission = tl.load(frame + blank, live).to(tl.float32)
    blanks, others = tl.zeros((FRAMES, 1), tl.float32), tl.zeros((FRAMES, 1), tl.float32)
    for first in range(0, width + 1, BLOCK):
        i = first + lane
        paths = _posterior(alpha + i, beta + length - i, blank_emission, log_likelihood, live & (i <= length))
        blanks += tl.sum(paths, 1, keep_dims=True)
        label, position = tl.load(sorted_labels + i, i < width, -1), tl.load(order + i, i < width, 0)
        inside = live & (position < length) & (label >= 0) & (label < classes)
        emission = tl.load(frame + label, inside).to(tl.float32)
        paths = _posterior(
            alpha + pitch + position, beta + pitch + length - 1 - position, emission, log_likelihood, inside
        )
        others += tl.sum(paths, 1, keep_dims=True)
    # The paths of a frame add up to 1. Making them do so takes out most of the recurrence's rounding error.
    normalizer = 1.0 / (blanks + others)

    for first in range(0, classes, BLOCK):
        column = first + lane
        probability = exp(tl.load(frame + column, live & (column < classes)).to(tl.float32))
        values = (probability - tl.where(column == blank, blanks, 0.0) * normalizer) * scale
        tl.store(gradient + column, tl.where(live, values, poison), (t < frames) & (column < classes))
    tl.debug_barrier()

    # Equal labels are neighbours once sorted. The first of each run adds up the rest, in order, and writes again.
    for first in range(0, width, BLOCK):
        j = first + lane
        label, position = tl.load(sorted_labels + j, j < width, -1), tl.load(order + j, j < width, 0)
        leads = (position < length) & (label >= 0) & (label < classes)
        leads &= label != tl.load(sorted_labels + j - 1, (j > 0) & (j < width), -1)
        emission = tl.load(frame + label, live & leads).to(tl.float32)
        sums, going = tl.zeros((FRAMES, BLOCK), tl.float32), leads
        while tl.max(going.to(tl.int32)) > 0:
            mirrored = beta + pitch + length - 1 - position
            sums += _posterior(alpha + pitch + position, mirrored, emission, log_likelihood, live & going)
            j += 1
            going &= j < width
            position = tl.load(order + j, going, 0)
            going &= (tl.load(sorted_labels + j, going, -1) == label) & (position < length)
        tl.store(gradient + label, (exp(emission) - sums * normalizer) * scale, live & leads)


def _sizes(log_probs: Tensor, targets: Tensor, table: Tensor) -> tuple[int, ...]:
    """The arguments of both kernels from `frame_stride` to `pitch`."""
    (frame_stride, sample_stride, _), (frames, _, classes) = log_probs.stride(), log_probs.shape
    return frame_stride, sample_stride, frames, targets.shape[1], classes, table.shape[-1]


def ctc_loss_forward(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    table: Tensor,
    loss: Tensor,
    blank: int,
    zero_infinity: int,
    reduction: int,
) -> None:
    if checks.debugging():
        bad_labels(targets, target_lengths, log_probs.shape[2], blank)
    target, (samples, directions, _, _, pitch) = target_of(log_probs), table.shape
    block = min(max(next_power_of_2(pitch), 64), target.pick(_MOST_STATES))
    launch = launcher(
        tw_ctc_loss_scan, BLOCK=block, AHEAD=4, CHUNKED=pitch > block, num_warps=target.warps(block), num_stages=1
    )
    losses = loss if reduction == NONE else loss.new_empty(samples)
    tensors = (log_probs, targets, input_lengths, target_lengths, table, losses)
    options = (blank, zero_infinity, int(reduction == MEAN))
    launch((samples, directions), *tensors, *_sizes(log_probs, targets, table), *options)
    if reduction != NONE:
        reduce_loss(losses, samples, loss, mean_count(reduction, samples))


def ctc_loss_backward(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    table: Tensor,
    grad: Tensor,
    result: Tensor,
    blank: int,
    zero_infinity: int,
    reduction: int,
) -> None:
    target, (frames, samples, _) = target_of(log_probs), log_probs.shape
    frames_a_program = target.pick(_FRAMES)
    launch = launcher(
        tw_ctc_loss_backward, FRAMES=frames_a_program, BLOCK=128, num_warps=target.warps(128), num_stages=1
    )
    # Stable, so that within a run of equal labels any padding comes last.
    tensors = (log_probs, *targets.sort(stable=True), input_lengths, target_lengths, table, grad, result)
    options = (blank, zero_infinity, int(reduction == MEAN), samples, int(reduction == NONE))
    launch((samples * ceil_div(frames, frames_a_program),), *tensors, *_sizes(log_probs, targets, table), *options)
