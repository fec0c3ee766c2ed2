"""InfoNCE in Triton. A program takes one run of one query's negatives, and a second kernel merges the runs."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.math import LARGEST, aligned, exp
from tilewright._kernels.gpu.tiles import Tile
from tilewright._runtime.layout import alignment, ceil_div, next_power_of_2
from tilewright._runtime.targets import target_of

# Elements and threads.
_FORWARD = {"nvidia": Tile(elements=4096, threads=64), "default": Tile(elements=4096, threads=256)}
_MERGE = {"default": Tile(elements=2048, threads=256)}
_BACKWARD = {"nvidia": Tile(elements=8192, threads=256), "default": Tile(elements=2048, threads=256)}


@triton.jit
def _vector(source: tl.tensor, row: tl.tensor, column: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(source + row * width + column, column < width, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["batch_stride", "key_stride", "count", "width", "runs"])
def _runs(
    query: tl.tensor,
    negatives: tl.tensor,
    scores: tl.tensor,
    parts: tl.tensor,
    pulls: tl.tensor,
    batch_stride: tl.tensor,
    key_stride: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    runs: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A run's scores and their peak; and relative to that, the sums of their exponentials and of its weighted keys."""
    await_earlier_kernels()
    width, program = aligned(width, ALIGN), tl.program_id(0).to(tl.int64)
    b, key = (tl.program_id(0) // runs).to(tl.int64), (tl.program_id(0) % runs).to(tl.int64) * ROWS
    key += tl.arange(0, ROWS)[:, None]
    negatives += b * aligned(batch_stride, ALIGN) + key * aligned(key_stride, ALIGN)
    lane = tl.arange(0, BLOCK)[None, :]
    head = tl.load(negatives + lane, (key < count) & (lane < width), 0.0)
    # Loaded as a single row, the query would pull the keys into its own layout, of one element a thread.
    column = tl.broadcast_to(lane, (ROWS, BLOCK))
    products = head.to(tl.float32) * _vector(query, b, column, width)
    if WIDE:
        for first in range(BLOCK, width, BLOCK):
            keys = tl.load(negatives + first + lane, (key < count) & (first + lane < width), 0.0).to(tl.float32)
            products += keys * _vector(query, b, first + column, width)
    own = tl.where(key < count, tl.sum(products, 1, keep_dims=True) * scale, float("-inf"))
    peak = tl.maximum(tl.max(own), -LARGEST)
    shares = exp(own - peak)
    tl.store(scores + b * count + key, own, key < count)
    tl.store(parts + 2 * program, peak)
    tl.store(parts + 2 * program + 1, tl.sum(shares))
    if pulls is not None:
        pulls += program * width
        tl.store(pulls + lane, tl.sum(head.to(tl.float32) * shares, 0, keep_dims=True), lane < width)
        if WIDE:
            for first in range(BLOCK, width, BLOCK):  # out of the cache
                keys = tl.load(negatives + first + lane, (key < count) & (first + lane < width), 0.0).to(tl.float32)
                tl.store(pulls + first + lane, tl.sum(keys * shares, 0, keep_dims=True), first + lane < width)


@triton.jit(do_not_specialize=["width", "runs"])
def _merge(
    query: tl.tensor,
    positive: tl.tensor,
    parts: tl.tensor,
    pulls: tl.tensor,
    losses: tl.tensor,
    summary: tl.tensor,
    pull: tl.tensor,
    width: tl.tensor,
    runs: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    await_earlier_kernels()
    width, b = aligned(width, ALIGN), tl.program_id(0).to(tl.int64)
    lane, step = tl.arange(0, BLOCK)[None, :], tl.arange(0, ROWS)[:, None]
    parts += 2 * b * runs
    peaks, sums = tl.full((ROWS, 1), -LARGEST, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    for first in range(0, runs, ROWS):
        run = first + step
        found, added = tl.load(parts + 2 * run, run < runs, -LARGEST), tl.load(parts + 2 * run + 1, run < runs, 0.0)
        higher = tl.maximum(peaks, found)
        peaks, sums = higher, sums * exp(peaks - higher) + added * exp(found - higher)
    products = tl.zeros((1, BLOCK), tl.float32)
    for left in range(0, width, BLOCK):
        products += _vector(query, b, left + lane, width) * _vector(positive, b, left + lane, width)
    own = tl.sum(products) * scale
    peak = tl.maximum(tl.max(peaks), own)
    others = tl.sum(sums * exp(peaks - peak))
    total = others + exp(own - peak)
    tl.store(losses + b, peak - own + tl.log(total))
    tl.store(summary + 3 * b, peak)
    tl.store(summary + 3 * b + 1, 1.0 / total)
    tl.store(summary + 3 * b + 2, others / total)
    if pull is not None:
        for left in range(0, width, BLOCK):
            column, weighted = left + lane, tl.zeros((ROWS, BLOCK), tl.float32)
            for first in range(0, runs, ROWS):
                run = first + step
                part = tl.load(pulls + (b * runs + run) * width + column, (run < runs) & (column < width), 0.0)
                weighted += part * exp(tl.load(parts + 2 * run, run < runs, -LARGEST) - peak)
            result = tl.sum(weighted, 0, keep_dims=True) - others * _vector(positive, b, column, width)
            tl.store(pull + b * width + column, result / total, column < width)


@triton.jit(do_not_specialize=["count", "width", "runs"])
def _backward(
    grad: tl.tensor,
    query: tl.tensor,
    scores: tl.tensor,
    summary: tl.tensor,
    pull: tl.tensor,
    dquery: tl.tensor,
    dpositive: tl.tensor,
    dnegatives: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    runs: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """One block of columns of one run. The first run also has the query and the positive."""
    await_earlier_kernels()
    width, program = aligned(width, ALIGN), tl.program_id(0)
    blocks = tl.cdiv(width, BLOCK)
    column = (program % blocks).to(width.dtype) * BLOCK + tl.arange(0, BLOCK)[None, :]
    b, run = (program // blocks // runs).to(tl.int64), (program // blocks % runs).to(tl.int64)
    slope = tl.load(grad + b) * scale
    q = _vector(query, b, column, width) * slope
    if dnegatives is not None:
        key = run * ROWS + tl.arange(0, ROWS)[:, None]
        shares = exp(tl.load(scores + b * count + key, key < count, 0.0) - tl.load(summary + 3 * b))
        shares *= tl.load(summary + 3 * b + 1)
        tl.store(dnegatives + (b * count + key) * width + column, shares * q, (key < count) & (column < width))
    if run == 0:
        tl.store(dpositive + b * width + column, -tl.load(summary + 3 * b + 2) * q, column < width)
        if pull is not None:
            tl.store(dquery + b * width + column, _vector(pull, b, column, width) * slope, column < width)


def _tiles(table: dict[str, Tile], query: Tensor, *strides: int) -> dict[str, Any]:
    target, width = target_of(query), query.shape[1]
    wide_loads = alignment(width, *strides) == 8
    tile, threads = target.pick(table)
    tile, block = tile if wide_loads else min(tile, 16 * threads, 2048), min(max(next_power_of_2(width), 32), 128)
    return {"ROWS": tile // block, "BLOCK": block, "ALIGN": 8 if wide_loads else 1, "num_warps": target.warps(threads)}


def info_nce_forward(
    query: Tensor,
    positive: Tensor,
    negatives: Tensor,
    losses: Tensor,
    scores: Tensor,
    summary: Tensor,
    pull: Tensor | None,
    scale: float,
) -> None:
    (batch, count, width), strides = negatives.shape, negatives.stride()[:2]
    tiles = _tiles(_FORWARD, query, *strides)
    runs = ceil_div(count, tiles["ROWS"])
    parts, pulls = losses.new_empty((batch, runs, 2)), None if pull is None else losses.new_empty((batch, runs, width))
    launcher(_runs, **tiles, WIDE=width > tiles["BLOCK"])(
        (batch * runs,), query, negatives, scores, parts, pulls, *strides, count, width, runs, scale
    )
    merge = launcher(_merge, **_tiles(_MERGE, query))
    merge((batch,), query, positive, parts, pulls, losses, summary, pull, width, runs, scale)


def info_nce_backward(
    grad: Tensor,
    query: Tensor,
    scores: Tensor,
    summary: Tensor,
    pull: Tensor | None,
    dquery: Tensor | None,
    dpositive: Tensor,
    dnegatives: Tensor | None,
    scale: float,
) -> None:
    tiles, (batch, count), width = _tiles(_BACKWARD, query), scores.shape, query.shape[1]
    runs = 1 if dnegatives is None else max(1, ceil_div(count, tiles["ROWS"]))
    tensors = grad, query, scores, summary, pull, dquery, dpositive, dnegatives
    launcher(_backward, **tiles)((batch * runs * ceil_div(width, tiles["BLOCK"]),), *tensors, count, width, runs, scale)
