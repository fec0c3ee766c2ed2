"""Integer and bit arithmetic that the scalar and the vector units share."""

import operator
from collections.abc import Callable

import numpy as np

from emulator.waves import Array

Binary = Callable[[Array, Array], Array]

BITWISE: dict[str, Binary] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    **dict.fromkeys(("andn2", "and_not1"), lambda a, b: a & ~b),
    **dict.fromkeys(("orn2", "or_not1"), lambda a, b: a | ~b),
    **dict.fromkeys(("andn1", "and_not0"), lambda a, b: ~a & b),
    **dict.fromkeys(("orn1", "or_not0"), lambda a, b: ~a | b),
}
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


def _amount(x: Array, count: Array) -> Array:
    return (count & 8 * x.itemsize - 1).astype(x.dtype, copy=False)


def shift_left(x: Array, count: Array) -> Array:
    return x << _amount(x, count)


def shift_right(x: Array, count: Array) -> Array:
    """Arithmetic for a signed `x`."""
    return x >> _amount(x, count)


def widen(x: Array) -> Array:
    return x.astype(f"{x.dtype.kind}8")


def low_24(x: Array) -> Array:
    return x << 8 >> 8


def multiply_high(a: Array, b: Array) -> Array:
    return widen(a) * widen(b) >> 32


def bit_field(x: Array, offset: Array, width: Array) -> Array:
    """Sign-extended for a signed `x`."""
    spare = (8 * x.itemsize - np.minimum(width, 8 * x.itemsize)).astype(x.dtype)
    return np.where(width == 0, 0, shift_right(x, offset) << spare >> spare)


def bit_mask(width: Array, offset: Array) -> Array:
    return shift_left(shift_left(np.ones_like(width), width) - 1, offset)


def _bytes(x: Array) -> Array:
    return np.ascontiguousarray(x)[..., None].view(np.uint8)


def reverse_bits(x: Array) -> Array:
    return np.ascontiguousarray(_REVERSED_BYTES[_bytes(x)[..., ::-1]]).view(x.dtype)[..., 0]


def count_ones(x: Array) -> Array:
    return np.unpackbits(_bytes(x), axis=-1).sum(-1, dtype=np.uint32)


def trailing_zeros(x: Array) -> Array:
    """-1 for 0."""
    return np.where(x == 0, -1, count_ones(~x & x - 1).astype(np.int32))


def leading_zeros(x: Array) -> Array:
    return trailing_zeros(reverse_bits(x))


def leading_signs(x: Array) -> Array:
    return leading_zeros(np.where(x < 0, ~x, x))


def pack_halves(low: Array, high: Array) -> Array:
    return high.astype(np.uint32) << 16 | low.astype(np.uint16)


def add_with_carry(a: Array, b: Array, carry: Array | int = 0) -> tuple[Array, Array]:
    total = a.astype(np.int64) + b + carry
    return total, total >> 32 != 0


def subtract_with_borrow(a: Array, b: Array, borrow: Array | int = 0) -> tuple[Array, Array]:
    difference = a.astype(np.int64) - b - borrow
    return difference, difference < 0


def permute_bytes(high: Array, low: Array, selectors: Array) -> Array:
    """Selectors 0 to 7 take a byte, 8 to 11 the sign of byte 1, 3, 5 or 7, 12 gives 0x00 and the rest 0xff."""
    choices, picks = _bytes(widen(high) << 32 | low), _bytes(selectors)
    if picks.max() > 7:
        signs = (choices[..., 1::2] >> 7) * np.uint8(255)
        constants = np.broadcast_to(np.array([0, 255], np.uint8), (*choices.shape[:2], 2))
        choices, picks = np.concatenate([choices, signs, constants], -1), np.minimum(picks, 13)
    uniform = (selectors == selectors.flat[0]).all()
    picked = choices.take(picks[0, 0], -1) if uniform else np.take_along_axis(choices, picks, -1)
    return picked.view(np.uint32)[..., 0]
