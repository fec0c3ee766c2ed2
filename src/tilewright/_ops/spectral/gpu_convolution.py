"""Convolution in Triton: directly, or through an FFT that never leaves the chip.

A real block of 2M samples, taken modulo z^M - i, is M complex points: the first half real and the second imaginary.
A product modulo that polynomial is the real convolution, with any overhang wrapped round and negated. Each stage of
the transform splits z^n - c into z^(n/2) ∓ √c. After d stages, part r has √c = exp(2πi (1 + 4r) / 2^(d + 3)), and
its halves become parts r and r + 2^d.

A thread holds 16 points of one part, as tuples of 16 tensors, and does up to four stages on them in registers.
Between such passes the threads exchange points through shared memory.

Triton's compile time here is the number of loads times the square of the longest stretch of straight code. So memory
is read in a few large tensors that are then taken apart, and each stage sits behind `live`, a condition that always
holds and that is folded away later.
"""

# Tuples grow in unrolled loops, and Triton cannot compile the annotations that mypy would need for that.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.launch import launcher
from tilewright._ops.spectral.gpu_tiles import cos_sin, launch_tiles, tile
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import target_of

_FEWEST_THREADS = {"default": 128}  # short blocks are stacked up to this


@triton.jit(do_not_specialize=["fft_threads"])
def tw_spectral_conv_twiddles(table: tl.tensor, fft_threads: tl.tensor, BLOCK: tl.constexpr) -> None:
    """For each of three passes and each thread of an FFT, the √c of 8 pieces, laid out for `_thread_addresses`.

    The stages of a pass have 1, 2, 4 and 8 pieces. The later half of each are a quarter turn on, and are left out.
    """
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    fft_pass, fft_thread, slot = entry // (8 * fft_threads), entry % fft_threads, entry // fft_threads % 8
    parts = tl.where(fft_pass == 0, 1, tl.where(fft_pass == 1, fft_threads // 16, fft_threads))
    pieces = tl.where(slot < 2, slot + 1, tl.where(slot < 4, 4, 8))
    part = fft_thread * parts // fft_threads + (slot - pieces // 2) * parts
    quarters = tl.div_rn((1 + 4 * part).to(tl.float32), (2 * parts * pieces).to(tl.float32))  # of a turn; exact
    whole = tl.where(quarters > 1.5, 2.0, tl.where(quarters > 0.5, 1.0, 0.0))
    cosine, sine = cos_sin((quarters - whole) * 1.5707963267948966)
    tl.store(table + 2 * entry - fft_thread, tl.where(whole == 1.0, -sine, cosine * (1.0 - whole)), fft_pass < 3)
    tl.store(
        table + 2 * entry - fft_thread + fft_threads, tl.where(whole == 1.0, cosine, sine * (1.0 - whole)), fft_pass < 3
    )


@triton.jit
def _thread_addresses(
    start: tl.tensor, fft_thread: tl.tensor, FFT_THREADS: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """The addresses of each thread's COUNT floats, in an array of (COUNT, FFT_THREADS)."""
    return (start + fft_thread)[:, None] + FFT_THREADS * tl.arange(0, COUNT)[None, :]


@triton.jit
def _stack(z: tl.tensor, THREADS: tl.constexpr) -> tl.tensor:
    """16 (re, im) pairs of vectors as one tensor of (THREADS, 16, 2)."""
    values = ()
    for i in tl.static_range(32):
        values = values + (z[i // 2][i % 2],)
    for axis in tl.static_range(5):
        joined = ()
        for i in tl.static_range(16 >> axis):
            joined = joined + (tl.join(values[i], values[i + (16 >> axis)]),)
        values = joined
    return tl.reshape(values[0], (THREADS, 16, 2))


@triton.jit
def _unstack(stacked: tl.tensor, THREADS: tl.constexpr, PAIRS: tl.constexpr = 16) -> tuple[tl.tensor, ...]:
    """Undoes `_stack`, for 16 pairs or 8."""
    if PAIRS == 16:
        values = (tl.reshape(stacked, (THREADS, 2, 2, 2, 2, 2)),)
    else:
        values = (tl.reshape(stacked, (THREADS, 2, 2, 2, 2)),)
    for axis in tl.static_range(3 + PAIRS // 8):
        lows = ()
        highs = ()
        for i in tl.static_range(1 << axis):
            low, high = tl.split(values[i])
            lows, highs = lows + (low,), highs + (high,)
        values = lows + highs
    z = ()
    for i in tl.static_range(PAIRS):
        z = z + ((values[2 * i], values[2 * i + 1]),)
    return z


@triton.jit
def _twiddles(
    table: tl.tensor, fft_thread: tl.tensor, FFT_THREADS: tl.constexpr, THREADS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """One pass's 15 pairs. Those of stage s start at 2^s - 1."""
    stored = _unstack(tl.load(_thread_addresses(table, fft_thread, FFT_THREADS, 16)), THREADS, 8)
    twiddles = (stored[0],)
    for stage in tl.static_range(3):
        turned = ()
        for slot in tl.static_range(1 << stage, 2 << stage):
            twiddles, turned = twiddles + (stored[slot],), turned + ((-stored[slot][1], stored[slot][0]),)
        twiddles = twiddles + turned
    return twiddles


@triton.jit
def _butterflies(z: tl.tensor, twiddles: tl.tensor, live: tl.tensor, STAGES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """STAGES radix-2 stages on 16 pairs. They come out ordered by piece, and then by position within it."""
    for stage in tl.static_range(STAGES):
        if live:
            sums = ()
            differences = ()
            for piece in tl.static_range(1 << stage):
                w_re, w_im = twiddles[(1 << stage) - 1 + piece]
                for i in tl.static_range(piece * (16 >> stage), piece * (16 >> stage) + (8 >> stage)):
                    a_re, a_im = z[i]
                    b_re, b_im = z[i + (8 >> stage)]
                    re, im = a_re + w_re * b_re - w_im * b_im, a_im + w_re * b_im + w_im * b_re
                    sums, differences = sums + ((re, im),), differences + ((2.0 * a_re - re, 2.0 * a_im - im),)
            z = sums + differences
    return z


@triton.jit
def _inverse_butterflies(
    z: tl.tensor, twiddles: tl.tensor, live: tl.tensor, STAGES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Undoes `_butterflies`, but for a factor of 2 a stage."""
    for stage in tl.static_range(STAGES - 1, -1, -1):
        if live:
            joined = ()
            for piece in tl.static_range(1 << stage):
                w_re, w_im = twiddles[(1 << stage) - 1 + piece]
                lows = ()
                highs = ()
                for i in tl.static_range(piece * (8 >> stage), (piece + 1) * (8 >> stage)):
                    re, im = z[i][0] - z[i + 8][0], z[i][1] - z[i + 8][1]
                    lows = lows + ((z[i][0] + z[i + 8][0], z[i][1] + z[i + 8][1]),)
                    highs = highs + ((re * w_re + im * w_im, im * w_re - re * w_im),)
                joined = joined + lows + highs
            z = joined
    return z


@triton.jit
def _exchange(
    z: tl.tensor,
    FFTS: tl.constexpr,
    PARTS: tl.constexpr,
    PART_THREADS: tl.constexpr,
    PIECES: tl.constexpr,
    BACK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """After a pass cut each of PARTS parts, held by PART_THREADS threads, into PIECES: gives each its own threads."""
    points = _stack(z, FFTS * PARTS * PART_THREADS)
    if BACK:
        points = tl.permute(tl.reshape(points, (FFTS * PIECES * PARTS, PART_THREADS // PIECES, 16, 2)), (0, 2, 1, 3))
        points = tl.permute(
            tl.reshape(points, (FFTS, PIECES, PARTS, 16 // PIECES, PART_THREADS, 2)), (0, 2, 4, 1, 3, 5)
        )
    else:
        points = tl.permute(
            tl.reshape(points, (FFTS, PARTS, PART_THREADS, PIECES, 16 // PIECES, 2)), (0, 3, 1, 4, 2, 5)
        )
        points = tl.permute(tl.reshape(points, (FFTS * PIECES * PARTS, 16, PART_THREADS // PIECES, 2)), (0, 2, 1, 3))
    return _unstack(points, FFTS * PARTS * PART_THREADS)


# Knowing the alignment, Triton would give each thread several neighbours' values, and then have to hand them back.
@triton.jit(
    do_not_specialize=["stride", "samples", "length", "filters", "repeats", "origin", "lead", "step", "count"],
    do_not_specialize_on_alignment=["x", "spectra", "table", "y"],
)
def tw_spectral_conv_fft(
    x: tl.tensor,
    spectra: tl.tensor,
    table: tl.tensor,
    y: tl.tensor,
    stride: tl.tensor,
    samples: tl.tensor,
    length: tl.tensor,
    filters: tl.tensor,
    repeats: tl.tensor,
    origin: tl.tensor,
    lead: tl.tensor,
    step: tl.tensor,
    count: tl.tensor,
    FFTS: tl.constexpr,
    FFT_THREADS: tl.constexpr,
    FIRST_STAGES: tl.constexpr,
) -> None:
    """Filters `count` blocks of x into y; without y, stores their spectra. FFT_THREADS threads take each block.

    A program has FFTS blocks. The first pass has FIRST_STAGES stages, and the one or two after it have four.
    """
    live = count > 0
    tl.assume(live)
    THREADS: tl.constexpr = FFTS * FFT_THREADS
    thread = tl.arange(0, THREADS)
    fft_thread, block = thread % FFT_THREADS, tl.program_id(0) * FFTS
    if FFTS > 1:
        block += thread // FFT_THREADS
    blocks = ((length - 1) // step + 1).to(tl.int32)
    row, first = (block // blocks).to(tl.int64), (block % blocks).to(tl.int64) * step
    index = tl.arange(0, 32)[None, :]
    sample = (index % 2 * 16 + index // 2) * FFT_THREADS  # from the thread's first, in `_stack`'s order
    low = tl.maximum(-origin - first, 0).to(tl.int32) - fft_thread
    high = tl.where(block < count, tl.minimum(samples - origin - first, 32 * FFT_THREADS), 0).to(tl.int32) - fft_thread
    source = (x + row * stride + origin + first + fft_thread)[:, None] + sample
    signal = tl.load(source, (sample >= low[:, None]) & (sample < high[:, None]), 0.0).to(tl.float32)

    outer = _twiddles(table, fft_thread, FFT_THREADS, THREADS)
    z = _exchange(
        _butterflies(_unstack(signal, THREADS), outer, live, FIRST_STAGES),
        FFTS,
        1,
        FFT_THREADS,
        1 << FIRST_STAGES,
        False,
    )
    if FFT_THREADS > 16:
        middle = _twiddles(table + 16 * FFT_THREADS, fft_thread, FFT_THREADS, THREADS)
        z = _exchange(_butterflies(z, middle, live, 4), FFTS, FFT_THREADS // 16, 16, 16, False)
    inner = _twiddles(table + 32 * FFT_THREADS, fft_thread, FFT_THREADS, THREADS)
    z = _butterflies(z, inner, live, 4)

    spectrum = _thread_addresses(spectra + row // repeats % filters * (32 * FFT_THREADS), fft_thread, FFT_THREADS, 32)
    if y is None:
        terms = tl.reshape(_stack(z, THREADS), (THREADS, 32))
        tl.store(spectrum, terms * (1.0 / (16 * FFT_THREADS)), (high + fft_thread > 0)[:, None])
    else:
        response = _unstack(tl.load(spectrum), THREADS)
        product = ()
        for i in tl.static_range(16):
            re, im = response[i]
            product = product + ((z[i][0] * re - z[i][1] * im, z[i][0] * im + z[i][1] * re),)
        z = _inverse_butterflies(product, inner, live, 4)
        if FFT_THREADS > 16:
            z = _inverse_butterflies(_exchange(z, FFTS, FFT_THREADS // 16, 16, 16, True), middle, live, 4)
        z = _inverse_butterflies(_exchange(z, FFTS, 1, FFT_THREADS, 1 << FIRST_STAGES, True), outer, live, FIRST_STAGES)

        low = lead - fft_thread
        high = tl.where(block < count, tl.minimum(step, length - first), 0).to(tl.int32) + low
        target = (y + row * length + first - lead + fft_thread)[:, None] + sample
        result = tl.reshape(_stack(z, THREADS), (THREADS, 32))
        tl.store(target, result, (sample >= low[:, None]) & (sample < high[:, None]))


def convolve_in_blocks(
    x: Tensor, w: Tensor, y: Tensor, repeats: int, points: int, origin: int, lead: int, step: int
) -> None:
    target, fft_threads, length, filters = target_of(x), points // 16, y.shape[-1], len(w)
    ffts, stages = max(1, target.pick(_FEWEST_THREADS) // fft_threads), points.bit_length() - 1
    shape = {"FFTS": ffts, "FFT_THREADS": fft_threads, "FIRST_STAGES": (stages - 1) % 4 + 1}
    launch = launcher(tw_spectral_conv_fft, **shape, num_warps=target.warps(ffts * fft_threads))
    table, spectra = w.new_empty((3, 8, 2, fft_threads)), w.new_empty((filters, points, 2))
    launcher(tw_spectral_conv_twiddles, BLOCK=256, num_warps=target.warps(256))(
        (ceil_div(24 * fft_threads, 256),), table, fft_threads
    )
    one_block_each = (w.stride(0), w.shape[1], 1, filters, 1, 0, 0, 1, filters)
    launch((ceil_div(filters, ffts),), w, spectra, table, None, *one_block_each)
    count = len(x) * ceil_div(length, step)
    sizes = (x.stride(0), x.shape[1], length, filters, repeats, origin, lead, step, count)
    launch((ceil_div(count, ffts),), x, spectra, table, y, *sizes)


@triton.jit(do_not_specialize=["stride", "samples", "w_stride", "taps", "filters", "repeats", "start", "rows", "width"])
def tw_spectral_conv_direct(
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    stride: tl.tensor,
    samples: tl.tensor,
    w_stride: tl.tensor,
    taps: tl.tensor,
    filters: tl.tensor,
    repeats: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    NARROW: tl.constexpr,
) -> None:
    row, column, inside = tile(rows, width, BLOCK, NARROW)
    newest, weights = x + row * stride + start + column, w + row // repeats % filters * w_stride
    # The taps that meet a sample, as 32-bit bounds.
    low = tl.where(inside, tl.maximum(start + column - samples + 1, 0), taps).to(tl.int32)
    high = tl.minimum(start + column, taps).to(tl.int32)
    total = tl.zeros((BLOCK,), tl.float32)
    for tap in tl.range(taps, loop_unroll_factor=2):
        total += tl.load(newest - tap, (tap >= low) & (tap <= high), 0.0).to(tl.float32) * tl.load(weights + tap)
    tl.store(y + row * width + column, total, inside)


def convolve_directly(x: Tensor, w: Tensor, y: Tensor, repeats: int, start: int) -> None:
    sizes = (x.stride(0), x.shape[1], w.stride(0), w.shape[1], len(w), repeats, start)
    launch_tiles(tw_spectral_conv_direct, len(x), y.shape[-1], x, w, y, *sizes)


@triton.jit(do_not_specialize=["dy_stride", "other_stride", "length", "spans", "lags"])
def tw_spectral_conv_correlate(
    dy: tl.tensor,
    other: tl.tensor,
    partials: tl.tensor,
    dy_stride: tl.tensor,
    other_stride: tl.tensor,
    length: tl.tensor,
    spans: tl.tensor,
    lags: tl.tensor,
    LAGS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """partials[row, span, lag] is one span's share of Σ dy[row, lag + j] · other[row, j]."""
    task, span = tl.program_id(0).to(tl.int64), (length - 1) // spans + 1
    first = task % spans * span
    count = tl.minimum(span, length - first).to(tl.int32)
    sliding, fixed = dy + task // spans * dy_stride + first, other + task // spans * other_stride + first
    lag = tl.program_id(1) * LAGS + tl.arange(0, LAGS)
    sums = tl.zeros((LAGS, BLOCK), tl.float32)
    for start in range(0, count, BLOCK):
        j = (start + tl.arange(0, BLOCK))[None, :]
        inside = (lag < lags)[:, None] & (j < count)
        sums += tl.load(sliding + lag[:, None] + j, inside, 0.0) * tl.load(fixed + j, j < count, 0.0)
    tl.store(partials + task * lags + lag, tl.sum(sums, 1), lag < lags)


def correlate_directly(dy: Tensor, other: Tensor, partials: Tensor) -> None:
    rows, spans, lags = partials.shape
    launch = launcher(tw_spectral_conv_correlate, LAGS=4, BLOCK=512, num_warps=target_of(dy).warps(128))
    sizes = (dy.stride(0), other.stride(0), other.shape[1], spans, lags)
    launch((rows * spans, ceil_div(lags, 4)), dy, other, partials, *sizes)
