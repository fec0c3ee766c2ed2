"""The vector ALU's operations, without their "v_". Where gfx9 and gfx11 spell one differently, both are here."""

import operator
from collections.abc import Callable

import numpy as np

from emulator.isa import floats, integers
from emulator.isa.floats import fma, maximum, minimum
from emulator.isa.integers import Binary, low_24, shift_left, shift_right, widen
from emulator.isa.operands import TYPES, Table
from emulator.waves import Array

FLOATS, INTEGERS = "f16 f32 f64", "u16 i16 u32 i32"
UNARY, BINARY, TERNARY = "T -> T", "T T -> T", "T T T -> T"

VECTOR = Table()
add = VECTOR.add

# Moves
add("mov_T", "b16 b32 b64", UNARY, np.copy)
add("accvgpr_read_T accvgpr_write_T accvgpr_mov_T", "b32", UNARY, np.copy)
add("cndmask_T", "b16 b32", "T T mask -> T", lambda a, b, chosen: np.where(chosen, b, a))
add("swap_T", "b16 b32", "T T -> T T", lambda a, b: (b.copy(), a.copy()))

# Arithmetic of every type
add("add_T add_nc_T", f"{FLOATS} {INTEGERS}", BINARY, operator.add)
add("sub_T sub_nc_T", f"{FLOATS} {INTEGERS}", BINARY, operator.sub)
add("subrev_T subrev_nc_T", f"{FLOATS} {INTEGERS}", BINARY, lambda a, b: b - a)
add("max_T", f"{FLOATS} {INTEGERS}", BINARY, maximum)
add("min_T", f"{FLOATS} {INTEGERS}", BINARY, minimum)
add("max3_T", f"f16 f32 {INTEGERS}", TERNARY, lambda a, b, c: maximum(maximum(a, b), c))
add("min3_T", f"f16 f32 {INTEGERS}", TERNARY, lambda a, b, c: minimum(minimum(a, b), c))
add("maxmin_T", "f16 f32 u32 i32", TERNARY, lambda a, b, c: minimum(maximum(a, b), c))
add("minmax_T", "f16 f32 u32 i32", TERNARY, lambda a, b, c: maximum(minimum(a, b), c))
add("med3_T", f"f16 f32 {INTEGERS}", TERNARY, floats.median)

# Floating point
add("mul_T", FLOATS, BINARY, operator.mul)
add("fma_T fmac_T fmaak_T fmamk_T", FLOATS, TERNARY, fma)
add("fma_legacy_T", "f16", TERNARY, fma)  # in f32, "legacy" means that 0 times anything is 0
add("mad_T mac_T madak_T madmk_T mad_legacy_T", "f16", TERNARY, lambda a, b, c: a * b + c)
add("floor_T", FLOATS, UNARY, np.floor)
add("ceil_T", FLOATS, UNARY, np.ceil)
add("trunc_T", FLOATS, UNARY, np.trunc)
add("rndne_T", FLOATS, UNARY, np.rint)
add("fract_T", FLOATS, UNARY, floats.fraction)
add("ldexp_T", "f32 f64", "T i32 -> T", np.ldexp)
add("ldexp_T", "f16", "T i16 -> T", np.ldexp)
add("frexp_mant_T", FLOATS, UNARY, lambda x: np.frexp(x)[0])
add("frexp_exp_i32_T", "f32 f64", "T -> i32", lambda x: np.frexp(x)[1] * np.isfinite(x))
add("frexp_exp_i16_T", "f16", "T -> i16", lambda x: np.frexp(x)[1] * np.isfinite(x))
add("rcp_T rcp_iflag_T", FLOATS, UNARY, floats.transcendental(np.reciprocal))
add("rsq_T", FLOATS, UNARY, floats.transcendental(lambda x: 1 / np.sqrt(x)))
add("sqrt_T", FLOATS, UNARY, floats.transcendental(np.sqrt))
add("exp_T", "f16 f32", UNARY, floats.transcendental(np.exp2))
add("log_T", "f16 f32", UNARY, floats.transcendental(np.log2))
add("sin_T", "f16 f32", UNARY, lambda turns: np.sin(2 * np.pi * np.fmod(widen(turns), 1)))
add("cos_T", "f16 f32", UNARY, lambda turns: np.cos(2 * np.pi * np.fmod(widen(turns), 1)))
add("div_scale_T", "f32 f64", "T T T -> T mask", floats.division_scale)
add("div_fmas_T", "f32 f64", "T T T mask -> T", floats.division_fma)
add("div_fixup_T", FLOATS, TERNARY, floats.division_fixup)

# Conversions
add("cvt_f32_T", "f16 f64 i32 u32", "T -> f32", np.copy)
add("cvt_f64_T", "f32 i32 u32", "T -> f64", np.copy)
add("cvt_f16_T", "f32 i16 u16", "T -> f16", np.copy)
add("cvt_i32_i16", "", "i16 -> i32", np.copy)
add("cvt_u32_u16", "", "u16 -> u32", np.copy)
for _kind, _sources in {"i32": "f32 f64", "u32": "f32 f64", "i16": "f16", "u16": "f16"}.items():
    add(f"cvt_{_kind}_T", _sources, f"T -> {_kind}", floats.to_integer(TYPES[_kind].type))
for _byte in range(4):
    add(f"cvt_f32_ubyte{_byte}", "", "u32 -> f32", lambda x, shift=8 * _byte: x >> shift & 255)
_to_int32 = floats.to_integer(np.int32)
add("cvt_flr_i32_T cvt_floor_i32_T", "f32", "T -> i32", lambda x: _to_int32(np.floor(x)))
add("cvt_rpi_i32_T cvt_nearest_i32_T", "f32", "T -> i32", lambda x: _to_int32(np.floor(x + 0.5)))
add("pack_b32_f16", "", "f16 f16 -> u32", lambda *pair: integers.pack_halves(*(x.view(np.uint16) for x in pair)))
add(
    "cvt_pkrtz_f16_f32 cvt_pk_rtz_f16_f32",
    "",
    "f32 f32 -> u32",
    lambda *pair: integers.pack_halves(*map(floats.half_towards_zero, pair)),
)
add("cvt_pk_u16_T", "u32", "T T -> u32", lambda *pair: integers.pack_halves(*(x.clip(0, 65535) for x in pair)))
add("cvt_pk_i16_T", "i32", "T T -> u32", lambda *pair: integers.pack_halves(*(x.clip(-32768, 32767) for x in pair)))

# Integer products and carries
add("mul_lo_T", "u16 u32", BINARY, operator.mul)
add("mul_hi_T", "u32 i32", BINARY, integers.multiply_high)
add("mad_T mad_legacy_T", "u16 i16", TERNARY, lambda a, b, c: a * b + c)
for _sign in "ui":
    _word = f"{_sign}32"
    add(f"mul_T_{_sign}24", _word, BINARY, lambda a, b: low_24(a) * low_24(b))
    add(f"mul_hi_T_{_sign}24", _word, BINARY, lambda a, b: integers.multiply_high(low_24(a), low_24(b)))
    add(f"mad_T_{_sign}24", _word, TERNARY, lambda a, b, c: low_24(a) * low_24(b) + c)
    add(f"mad_T_{_sign}16", _word, f"{_sign}16 {_sign}16 T -> T", lambda a, b, c: a.astype(c.dtype) * b + c)


def _wide_multiply_add(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """The sum, and bit 64 of it."""
    product = widen(a) * widen(b)
    total = product + c
    carry = total.view(np.uint64) < product.view(np.uint64)
    return total, carry ^ (product < 0) ^ (c < 0)


add("mad_u64_u32", "", "u32 u32 u64 -> u64 mask", _wide_multiply_add)
add("mad_i64_i32", "", "i32 i32 i64 -> i64 mask", _wide_multiply_add)
for _without, _with, _function in (
    ("add_co_T", "addc_co_T add_co_ci_T", integers.add_with_carry),
    ("sub_co_T", "subb_co_T sub_co_ci_T", integers.subtract_with_borrow),
    ("subrev_co_T", "subbrev_co_T subrev_co_ci_T", lambda a, b, *borrow: integers.subtract_with_borrow(b, a, *borrow)),
):
    add(_without, "u32", "T T -> T mask", _function)
    add(_with, "u32", "T T mask -> T mask", _function)
add("add3_T", "u32", TERNARY, lambda a, b, c: a + b + c)
add("xad_T", "u32", TERNARY, lambda a, b, c: (a ^ b) + c)
add("sad_T", "u32", TERNARY, lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c)
add("add_lshl_T", "u32", TERNARY, lambda a, b, count: shift_left(a + b, count))
add("lshl_add_T", "u32 u64", "T u32 T -> T", lambda a, count, b: shift_left(a, count) + b)

# Bits
for _name in ("and", "or", "xor", "xnor"):
    add(f"{_name}_T", "b16 b32", BINARY, integers.BITWISE[_name])
add("not_T", "b16 b32", UNARY, operator.invert)
add("or3_T", "b32", TERNARY, lambda a, b, c: a | b | c)
add("xor3_T", "b32", TERNARY, lambda a, b, c: a ^ b ^ c)
add("and_or_T", "b32", TERNARY, lambda a, b, c: a & b | c)
add("bfi_T", "b32", TERNARY, lambda chosen, a, b: chosen & a | ~chosen & b)
add("lshl_or_T", "b32", TERNARY, lambda a, count, b: shift_left(a, count) | b)
for _bits, _count in ((16, "u16"), (32, "u32"), (64, "u32")):
    add("lshlrev_T", f"b{_bits}", f"{_count} T -> T", lambda count, x: shift_left(x, count))
    add("lshrrev_T", f"b{_bits}", f"{_count} T -> T", lambda count, x: shift_right(x, count))
    add("ashrrev_T", f"i{_bits}", f"{_count} T -> T", lambda count, x: shift_right(x, count))
add("alignbit_T", "b32", TERNARY, lambda high, low, count: (widen(high) << 32 | low) >> (count & 31))
add("alignbyte_T", "b32", TERNARY, lambda high, low, count: (widen(high) << 32 | low) >> 8 * (count & 3))
add("bfe_T", "u32 i32", "T u32 u32 -> T", lambda x, offset, width: integers.bit_field(x, offset, width & 31))
add("bfm_T", "b32", BINARY, integers.bit_mask)
add("bfrev_T", "b32", UNARY, integers.reverse_bits)
add("perm_T", "b32", TERNARY, integers.permute_bytes)
add("bcnt_u32_T", "b32", BINARY, lambda x, start: integers.count_ones(x) + start)
add("ffbh_u32 clz_i32_u32", "", "u32 -> i32", integers.leading_zeros)
add("ffbl_b32 ctz_i32_b32", "", "u32 -> i32", integers.trailing_zeros)
add("ffbh_i32 cls_i32", "", "i32 -> i32", integers.leading_signs)


def _dot(elements: Callable[[Array], Array]) -> Callable[[Array, Array, Array], Array]:
    def unpack(x: Array) -> Array:
        return elements(np.ascontiguousarray(x)[..., None]).astype(np.float64)

    def dot(a: Array, b: Array, c: Array) -> Array:
        products = (unpack(a) * unpack(b)).sum(-1)
        return c + products.astype(np.float64 if c.dtype.kind == "f" else np.int64)

    return dot


# Dot products within a register
add("dot2_T_f16 dot2c_T_f16 dot2acc_T_f16", "f32", "u32 u32 T -> T", _dot(lambda x: x.view(np.float16)))
add("dot2_T_bf16", "f32", "u32 u32 T -> T", _dot(lambda x: floats.from_bfloat16(x.view(np.uint16))))
add("dot2_T_i16 dot2c_T_i16", "i32", "u32 u32 T -> T", _dot(lambda x: x.view(np.int16)))
add("dot2_T_u16", "u32", "u32 u32 T -> T", _dot(lambda x: x.view(np.uint16)))
add("dot4_T_i8 dot4c_T_i8", "i32", "u32 u32 T -> T", _dot(lambda x: x.view(np.int8)))
add("dot4_T_u8", "u32", "u32 u32 T -> T", _dot(lambda x: x.view(np.uint8)))

# Comparisons. The negated ones are true for NaN.
COMPARISONS: dict[str, Binary] = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq")}
COMPARISONS["lg"] = lambda a, b: (a < b) | (a > b)
COMPARISONS |= {f"n{name}": lambda a, b, test=test: ~test(a, b) for name, test in COMPARISONS.items()}
COMPARISONS |= {"ne": operator.ne, "o": lambda a, b: (a == a) & (b == b), "u": lambda a, b: (a != a) | (b != b)}
for _name, _test in COMPARISONS.items():
    add(f"cmp_{_name}_T", f"{FLOATS} {INTEGERS} u64 i64", "T T -> mask", _test)
add("cmp_class_T", FLOATS, "T u32 -> mask", floats.is_in_class)
