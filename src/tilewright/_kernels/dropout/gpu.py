"""The hash of __init__.py, for Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def _fold(word: tl.tensor) -> tl.tensor:
    return word ^ (word >> 16)


@triton.jit
def _multiply(word: tl.tensor) -> tl.tensor:
    word *= 0x85EBCA6B
    return (word ^ (word >> 13)) * 0xC2B2AE35


@triton.jit
def mix(word: tl.tensor) -> tl.tensor:
    return _fold(_multiply(_fold(word)))


@triton.jit
def survives(seed: tl.tensor, matrix: tl.tensor, row: tl.tensor, column: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """A fold is linear and its own inverse, so those between the last two hashes cancel."""
    first = mix((tl.load(seed) + matrix).to(tl.uint32))
    row_word = _multiply(_fold(first + row.to(tl.uint32)))
    column_word = _multiply(_fold(tl.load(seed + 1).to(tl.uint32) + column.to(tl.uint32)))
    return (_fold(_multiply(row_word ^ column_word)) >> 8).to(tl.int32) >= threshold
