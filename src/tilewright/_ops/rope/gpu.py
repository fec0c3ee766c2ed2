"""Rotary embedding in Triton. A program takes one token, and loads its angles once for every head of q and k."""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tilewright._C import Launcher
from tilewright._runtime.launch import launcher
from tilewright._runtime.layout import next_power_of_2
from tilewright._runtime.targets import Target, target_of

_TILES = {"default": (512, 64)}  # pairs and threads


@triton.jit
def load_pairs(
    rows: tl.tensor, inside: tl.tensor, HALF: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first and the second feature of each pair, for a column of row pointers."""
    if INTERLEAVED:
        feature = tl.arange(0, 2 * PAIRS)[None, :]
        both = tl.load(rows + feature, inside & (feature < 2 * HALF)).to(tl.float32)
        first, second = tl.split(tl.reshape(both, (rows.shape[0], PAIRS, 2)))
    else:
        pair = tl.arange(0, PAIRS)[None, :]
        first = tl.load(rows + pair, inside & (pair < HALF)).to(tl.float32)
        second = tl.load(rows + HALF + pair, inside & (pair < HALF)).to(tl.float32)
    return first, second


@triton.jit
def store_pairs(
    rows: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    inside: tl.tensor,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    if INTERLEAVED:
        feature = tl.arange(0, 2 * first.shape[1])[None, :]
        tl.store(rows + feature, tl.interleave(first, second), inside & (feature < 2 * HALF))
    else:
        pair = tl.arange(0, first.shape[1])[None, :]
        tl.store(rows + pair, first, inside & (pair < HALF))
        tl.store(rows + HALF + pair, second, inside & (pair < HALF))


@triton.jit
def rotate_heads(
    x: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    heads: tl.tensor,
    batch: tl.tensor,
    token: tl.tensor,
    matrix: tl.tuple,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    for first_head in range(0, heads, HEADS):
        head = (first_head + tl.arange(0, HEADS)).to(tl.int64)[:, None]
        source = x + batch * strides[0] + head * strides[1] + token * strides[2]
        target = out + batch * strides[3] + head * strides[4] + token * strides[5]
        a, b = load_pairs(source, head < heads, HALF, PAIRS, INTERLEAVED)
        store_pairs(
            target, a * matrix[0] + b * matrix[1], a * matrix[2] + b * matrix[3], head < heads, HALF, INTERLEAVED
        )
        for skip in range(0, REST, 2 * PAIRS):
            feature = 2 * HALF + skip + tl.arange(0, 2 * PAIRS)[None, :]
            inside = (head < heads) & (feature < 2 * HALF + REST)
            tl.store(target + feature, tl.load(source + feature, inside), inside)


@triton.jit(do_not_specialize=["q_heads", "k_heads", "length", "transposed"])
def _rope(
    q: tl.tensor,
    k: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    table_strides: tl.tuple,
    q_heads: tl.tensor,
    k_heads: tl.tensor,
    length: tl.tensor,
    transposed: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    batch, token = (tl.program_id(0) // length).to(tl.int64), (tl.program_id(0) % length).to(tl.int64)
    once = tl.zeros((1, 1), tl.int32)
    cos_row = cos + batch * table_strides[0] + token * table_strides[1] + once
    sin_row = sin + batch * table_strides[2] + token * table_strides[3] + once
    cos_a, cos_b = load_pairs(cos_row, once == 0, HALF, PAIRS, INTERLEAVED)
    sin_a, sin_b = load_pairs(sin_row, once == 0, HALF, PAIRS, INTERLEAVED)
    matrix = (cos_a, tl.where(transposed != 0, sin_b, -sin_a), tl.where(transposed != 0, -sin_a, sin_b), cos_b)
    if q is not None:
        rotate_heads(q, q_out, q_strides, q_heads, batch, token, matrix, HEADS, HALF, PAIRS, REST, INTERLEAVED)
    if k is not None:
        rotate_heads(k, k_out, k_strides, k_heads, batch, token, matrix, HEADS, HALF, PAIRS, REST, INTERLEAVED)


@functools.cache
def _plan(target: Target, size: int, rotary: int, interleaved: bool) -> Launcher:
    tile, threads = target.pick(_TILES)
    pairs = next_power_of_2(rotary // 2)
    shape = {"HEADS": max(1, min(16, tile // pairs)), "HALF": rotary // 2, "PAIRS": pairs, "REST": size - rotary}
    return launcher(_rope, **shape, INTERLEAVED=interleaved, num_warps=target.warps(threads))


def _heads_and_strides(x: Tensor | None, out: Any) -> tuple[int, tuple[int, ...]]:
    return (0, (0,)) if x is None else (x.shape[1], x.stride()[:3] + out.stride()[:3])


def rope_rotate(
    q: Any, k: Any, cos: Tensor, sin: Tensor, q_out: Any, k_out: Any, interleaved: bool, transposed: bool
) -> None:
    batch, _, length, size = (k if q is None else q).shape
    (q_heads, q_strides), (k_heads, k_strides) = _heads_and_strides(q, q_out), _heads_and_strides(k, k_out)
    tables, _, rotary = cos.shape
    shared = tables == 1
    table_strides = (0 if shared else cos.stride(0), cos.stride(1), 0 if shared else sin.stride(0), sin.stride(1))
    launch = _plan(target_of(cos), size, rotary, interleaved)
    tensors, strides = (q, k, cos, sin, q_out, k_out), (q_strides, k_strides, table_strides)
    launch((batch * length,), *tensors, *strides, q_heads, k_heads, length, int(transposed))
