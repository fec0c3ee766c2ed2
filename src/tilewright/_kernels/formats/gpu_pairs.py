"""Decodes two codes at a time, in the halves of one register, straight to 16-bit floats: PTX, written for each element.

Every value of every element but a table's is exact in both dtypes. `$0` onwards are the results, one for each code of
a 16-bit word, and then come the pair of words, the pair of scales and the pair of zero points.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import torch

from tilewright._kernels.formats import Element


class _Half(NamedTuple):
    name: str
    dtype: torch.dtype
    mantissa: int
    bias: int

    def bits(self, value: float) -> int:
        if self.dtype is torch.float16:
            return struct.unpack("H", struct.pack("e", value))[0]
        single = struct.unpack("I", struct.pack("f", value))[0]
        return (single + 0x7FFF + (single >> 16 & 1)) >> 16


_HALVES = {
    half.dtype: half for half in (_Half("bf16x2", torch.bfloat16, 7, 127), _Half("f16x2", torch.float16, 10, 15))
}
_AND_OR, _AND_XOR = "0xea", "0x6a"  # lop3's tables for (a & b) | c and (a & b) ^ c


def ptx(element: Element, dtype: torch.dtype, scaled: bool, has_zero_points: bool) -> str:
    """Empty for an element or a dtype that has none."""
    if dtype not in _HALVES or element.bits == 6 or element.nan_code == 0x80:
        return ""
    half, count = _HALVES[dtype], 16 // element.bits
    words, scales, zeros = (f"${count + i}" for i in range(3))
    if element.kind == "table":
        lines = _table(element, half, words, scales if scaled else "")
    elif element.kind == "integer":
        lines = _integers(element, half, words, zeros if has_zero_points else "")
    else:
        lines = _floats(element, half, words)
    ending = () if element.kind == "table" else _results(half, count, scales if scaled else "")
    return "{ .reg .b32 v<4>, t<4>, c, z; " + "; ".join((*lines, *ending)) + "; }"


def _results(half: _Half, count: int, scales: str) -> Iterator[str]:
    yield f"mov.b32 z, {_twice(0x8000)}"
    for i in range(count):
        yield f"fma.rn.{half.name} ${i}, v{i}, {scales}, z" if scales else f"mov.b32 ${i}, v{i}"


def _twice(bits: int) -> str:
    return hex(bits * 0x10001)


def _shifted(target: str, source: str, left: int) -> str:
    return f"shl.b32 {target}, {source}, {left}" if left >= 0 else f"shr.u32 {target}, {source}, {-left}"


def _integers(element: Element, half: _Half, words: str, zeros: str) -> Iterator[str]:
    """A code in the low bits of `unit`'s mantissa is `unit + code`. Before sm90, a multiply-add has to subtract."""
    unit, fma = 2.0**half.mantissa, f"fma.rn.{half.name}"
    magic, fits = half.bits(unit), element.bits <= half.mantissa
    sign = 0x80 if element.bits == 8 else 0
    yield f"mov.b32 c, {_twice(half.bits(-1.0))}"
    if fits:
        yield f"mov.b32 z, {_twice(half.bits(-unit - sign - (0 if zeros else element.zero)))}"
        if zeros:
            yield f"{fma} z, {zeros}, c, z"
        yield f"mov.b32 c, {_twice(half.bits(1.0))}"
    for i in range(16 // element.bits):
        yield _shifted("t0", words, -i * element.bits)
        if fits:
            yield f"lop3.b32 t0, t0, {_twice(2**element.bits - 1)}, {_twice(magic | sign)}, {_AND_XOR}"
            yield f"{fma} v{i}, t0, c, z"
        else:  # the low seven bits, less the sign bit
            yield f"lop3.b32 t1, t0, {_twice(0x7F)}, {_twice(magic)}, {_AND_OR}"
            yield f"lop3.b32 t0, t0, {_twice(0x80)}, {_twice(magic)}, {_AND_OR}"
            yield f"{fma} v{i}, t0, c, t1"
            if zeros:
                yield f"{fma} v{i}, {zeros}, c, v{i}"


def _floats(element: Element, half: _Half, words: str) -> Iterator[str]:
    """The bits are moved into place, where they are too small by the difference of the biases."""
    lowest, unsigned = half.mantissa - element.mantissa, 2 ** (element.bits - 1) - 1
    yield f"mov.b32 c, {_twice(half.bits(2.0 ** (half.bias - element.bias)))}"
    yield f"mov.b32 z, {_twice(0x8000)}"
    for i in range(16 // element.bits):
        yield _shifted("t0", words, lowest - i * element.bits)
        yield f"and.b32 t0, t0, {_twice(unsigned << lowest)}"
        if element.nan_code:  # only the codes that are not finite carry, and the carry fills the exponent
            carry = (unsigned + 1) << lowest
            yield f"add.u32 t1, t0, {_twice(1 << (half.mantissa if element.has_infinity else lowest))}"
            yield f"and.b32 t1, t1, {_twice(carry)}"
            yield f"mad.lo.u32 t0, t1, {0x8000 // carry - 1}, t0"
        yield _shifted("t1", words, 16 - (i + 1) * element.bits)
        yield f"lop3.b32 t0, t1, {_twice(0x8000)}, t0, {_AND_OR}"
        yield f"fma.rn.{half.name} v{i}, t0, c, z"


def _table(element: Element, half: _Half, words: str, scales: str) -> Iterator[str]:
    """Each thread of half a warp holds one entry, in the low half of t2 and the high half of t3.

    The other halves are zero, so scaling also joins a pair. That spares the integer units, which the shifts keep busy.
    """
    entries = [half.bits(value) for value in element.table]
    low, high = bytes(entry & 0xFF for entry in entries), bytes(entry >> 8 for entry in entries)
    # prmt picks one of eight bytes. ptxas does all this once.
    yield from ("mov.u32 t0, %laneid", "and.b32 c, t0, 7", "shr.u32 z, t0, 1", "and.b32 z, z, 4")
    for target, table in (("t2", low), ("t3", high)):
        quarters = struct.unpack("<4I", table)
        yield f"prmt.b32 t0, {quarters[0]}, {quarters[1]}, c"
        yield f"prmt.b32 t1, {quarters[2]}, {quarters[3]}, c"
        yield f"prmt.b32 {target}, t0, t1, z"
    yield from ("prmt.b32 t2, t2, t3, 0x4040", "shl.b32 t3, t2, 16", "shr.u32 t2, t2, 16")
    yield from (f"mov.b32 z, {_twice(0x8000)}", f"mov.b32 c, {scales or _twice(half.bits(1.0))}")
    for i in range(16 // element.bits):
        for target, held, shift in (("v0", "t2", 0), ("v1", "t3", 16)):
            yield f"shr.u32 t0, {words}, {shift + element.bits * (i ^ element.high_first)}"
            yield f"shfl.sync.idx.b32 {target}, {held}, t0, 31, 0xffffffff"
        yield f"fma.rn.{half.name} v0, v0, c, z"
        yield f"fma.rn.{half.name} ${i}, v1, c, v0"
