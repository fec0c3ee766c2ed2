"""The table of formats. The kernels and the reference take everything they know of a format from here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

SMALLEST_SCALE = torch.finfo(torch.float32).tiny
LARGEST_SCALE = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Element:
    """A small float: a sign, an exponent and `mantissa` bits, with subnormals."""

    bits: int
    mantissa: int
    bias: int
    largest: float
    nan_code: int = 0  # 0 where there is none. 0x80 takes the place of negative zero
    has_infinity: bool = False


@dataclass(frozen=True)
class Format:
    name: str
    element: Element
    dtype: torch.dtype = torch.uint8
    block: int = 0  # elements to a block scale: 16 means NVFP4's rule and 32 the OCP's

    @property
    def group(self) -> int:
        """The fewest elements that fill whole bytes."""
        return 8 // math.gcd(8, self.element.bits)

    @property
    def block_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.block == NV_BLOCK else torch.float8_e8m0fnu

    @property
    def amax_divisor(self) -> float:
        """What amax is divided by to give the default scale; 0 where that scale is simply 1."""
        if self.block == MX_BLOCK:
            return 0.0
        return self.element.largest * (E4M3.largest if self.block else 1.0)

    def data_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        *rows, width = shape or (1,)
        return (*rows, (width + self.group - 1) // self.group * (self.group * self.element.bits // 8))

    def block_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        *rows, width = shape or (1,)
        return (*rows, (width + self.block - 1) // self.block)


NV_BLOCK, MX_BLOCK = 16, 32

E4M3 = Element(8, 3, 7, 448.0, 0x7F)
E2M3 = Element(6, 3, 1, 7.5)
E3M2 = Element(6, 2, 3, 28.0)
E2M1 = Element(4, 1, 1, 6.0)

FORMATS = {
    format.name: format
    for format in (
        Format("fp8_e4m3", E4M3, torch.float8_e4m3fn),
        Format("fp8_e5m2", Element(8, 2, 15, 57344.0, 0x7F, has_infinity=True), torch.float8_e5m2),
        Format("fp8_e4m3fnuz", Element(8, 3, 8, 240.0, 0x80), torch.float8_e4m3fnuz),
        Format("fp8_e5m2fnuz", Element(8, 2, 16, 57344.0, 0x80), torch.float8_e5m2fnuz),
        Format("fp6_e2m3", E2M3),
        Format("fp6_e3m2", E3M2),
        Format("fp4_e2m1", E2M1),
        Format("nvfp4", E2M1, block=NV_BLOCK),
        Format("mxfp8", E4M3, torch.float8_e4m3fn, MX_BLOCK),
        Format("mxfp6", E3M2, block=MX_BLOCK),
        Format("mxfp4", E2M1, block=MX_BLOCK),
    )
}
NAMES = tuple(FORMATS)
