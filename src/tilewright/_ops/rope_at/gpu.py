"""Rotary embedding at given positions, in Triton.

A program computes the frequencies once, then loops over a few tokens; each token's angles serve all its heads.
"""

import functools
import math
import struct

import triton
import triton.language as tl
from torch import Tensor

from tilewright._C import Launcher
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.rotation import Rotation, rotate_heads
from tilewright._kernels.gpu.tiles import Tile
from tilewright._runtime.layout import ceil_div, next_power_of_2
from tilewright._runtime.targets import Target, target_of

_TILES = {"default": Tile(elements=512, threads=64)}  # an element is a pair of features
_PROGRAMS_PER_CORE = 64


@triton.jit
def _as_double(parts: tl.tuple) -> tl.tensor:
    return tl.cast(parts[0], tl.float64) + tl.cast(parts[1], tl.float64)


@triton.jit
def _cos_and_sin(turns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The whole turns come off in float64, so that a large position costs no accuracy."""
    # Beside 1.5 * 2^20, float64's last place is 2^-32, so the sum's low word is the fraction in fixed point.
    phase = (turns - tl.floor(turns) + 1572864.0).to(tl.int64, bitcast=True).to(tl.int32)
    quadrant = (phase + (1 << 29)) >> 30
    x = (phase - (quadrant << 30)).to(tl.float32) * (6.283185307179586 / 2**32)
    square = x * x
    sine = x + x * square * (((square * (1 / 362880) - 1 / 5040) * square + 1 / 120) * square - 1 / 6)
    cosine = (((square * (1 / 40320) - 1 / 720) * square + 1 / 24) * square - 0.5) * square + 1.0
    odd = (quadrant & 1) != 0
    cos, sin = tl.where(odd, -sine, cosine), tl.where(odd, cosine, sine)
    return tl.where(quadrant < 0, -cos, cos), tl.where(quadrant < 0, -sin, sin)


@triton.jit(do_not_specialize=["q_heads", "k_heads", "tokens"])
def tw_rope_at_rotate(
    q: tl.tensor,
    k: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    positions: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    q_heads: tl.tensor,
    k_heads: tl.tensor,
    tokens: tl.tensor,
    log2_ratio: tl.tuple,
    inverse_scale: tl.tuple,
    slope: tl.tuple,
    intercept: tl.tuple,
    unit: tl.tuple,
    direction: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    rates = tl.exp2(tl.arange(0, PAIRS)[None, :].to(tl.float64) * _as_double(log2_ratio)) * _as_double(unit)
    kept = tl.minimum(tl.maximum(rates * _as_double(slope) + _as_double(intercept), 0.0), 1.0)
    rates *= (kept + (1.0 - kept) * _as_double(inverse_scale)) * direction
    for index in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        cos, sin = _cos_and_sin(rates * tl.load(positions + token).to(tl.float64))
        rotation = Rotation(cos, -sin, sin, cos)
        rotate_heads(q, q_out, q_strides, q_heads, 0, token, rotation, HEADS, HALF, PAIRS, REST, INTERLEAVED)
        rotate_heads(k, k_out, k_strides, k_heads, 0, token, rotation, HEADS, HALF, PAIRS, REST, INTERLEAVED)


@functools.cache
def _plan(target: Target, rotary: int, rest: int, interleaved: bool) -> Launcher:
    tile, threads = target.pick(_TILES)
    if rotary % 16 or rest % 8:  # narrow loads need an address for each element
        tile //= 2
    pairs = next_power_of_2(rotary // 2)
    shape = {"HEADS": max(1, tile // pairs), "HALF": rotary // 2, "PAIRS": pairs, "REST": rest}
    return launcher(tw_rope_at_rotate, **shape, INTERLEAVED=interleaved, num_warps=target.warps(threads))


@functools.lru_cache(maxsize=64)
def _frequencies(rotary: int, theta: float, scale: float, slope: float, intercept: float) -> list[tuple[float, float]]:
    """Triton takes numbers as float32, so each goes as two of them: its nearest, and what that leaves."""
    values = (-2 * math.log2(theta) / rotary, 1 / scale, slope, intercept, 1 / math.tau)
    nearest = struct.unpack("5f", struct.pack("5f", *values))
    return [(near, value - near) for near, value in zip(nearest, values, strict=True)]


def _strides(x: Tensor, out: Tensor) -> tuple[int, ...]:
    return 0, x.stride(1), x.stride(0), 0, out.stride(1), out.stride(0)


def rope_at(
    q: Tensor,
    k: Tensor,
    q_out: Tensor,
    k_out: Tensor,
    positions: Tensor,
    rotary: int,
    interleaved: bool,
    theta: float,
    scale: float,
    slope: float,
    intercept: float,
    backwards: bool,
) -> None:
    tokens, q_heads, head_dim = q.shape
    if not tokens or not rotary:
        return
    target = target_of(q)
    launch = _plan(target, rotary, 0 if q_out is q else head_dim - rotary, interleaved)
    programs = ceil_div(tokens, ceil_div(tokens, _PROGRAMS_PER_CORE * target.cores))
    layout = _strides(q, q_out), _strides(k, k_out), q_heads, k.shape[1], tokens
    frequencies = _frequencies(rotary, theta, scale, slope, intercept)
    launch((programs,), q, k, q_out, k_out, positions, *layout, *frequencies, -1.0 if backwards else 1.0)
