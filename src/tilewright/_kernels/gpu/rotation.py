"""Device functions that rotate a token's heads, for the rotary embeddings."""

from typing import NamedTuple

import triton
import triton.language as tl


class Rotation(NamedTuple):
    """The 2×2 matrix that turns each pair of features (a, b). A plain rotation is (cos, -sin, sin, cos)."""

    a_from_a: tl.tensor
    a_from_b: tl.tensor
    b_from_a: tl.tensor
    b_from_b: tl.tensor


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
    rotation: Rotation,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Rotates the first 2 × HALF features of each of a token's heads, and copies the REST."""
    x_batch_stride, x_head_stride, x_token_stride, out_batch_stride, out_head_stride, out_token_stride = strides
    for first_head in range(0, heads, HEADS):
        head = (first_head + tl.arange(0, HEADS)).to(tl.int64)[:, None]
        source = x + batch * x_batch_stride + head * x_head_stride + token * x_token_stride
        target = out + batch * out_batch_stride + head * out_head_stride + token * out_token_stride
        a, b = load_pairs(source, head < heads, HALF, PAIRS, INTERLEAVED)
        new_a, new_b = a * rotation.a_from_a + b * rotation.a_from_b, a * rotation.b_from_a + b * rotation.b_from_b
        store_pairs(target, new_a, new_b, head < heads, HALF, INTERLEAVED)
        for skip in range(0, REST, 2 * PAIRS):
            feature = 2 * HALF + skip + tl.arange(0, 2 * PAIRS)[None, :]
            inside = (head < heads) & (feature < 2 * HALF + REST)
            tl.store(target + feature, tl.load(source + feature, inside), inside)
