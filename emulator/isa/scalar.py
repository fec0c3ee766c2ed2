"""Scalar ALU instructions. "scc" in a signature is an operand that the text leaves out."""

import operator
from collections.abc import Callable

import numpy as np

from emulator.assembly import Instruction, Operand, parse_operand
from emulator.isa import integers
from emulator.isa.integers import Binary, shift_left, shift_right, widen
from emulator.isa.operands import Table, reader, writer
from emulator.isa.vector import apply, write_each
from emulator.isa.vector_table import BINARY, COMPARISONS, UNARY, VECTOR
from emulator.waves import Array, Machine, Step, Waves

SCALAR = Table()
add = SCALAR.add
_WORDS = "b32 b64"


def _and_nonzero(function: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    return lambda *values: (result := function(*values), result != 0)


def _and_overflow(function: Binary) -> Callable[..., tuple[Array, Array]]:
    return lambda a, b: (exact := function(widen(a), b), exact != exact.astype(np.int32))


def _choosing(prefers_first: Binary) -> Callable[..., tuple[Array, Array]]:
    return lambda a, b: (np.where(first := prefers_first(a, b), a, b), first)


def _bit_field(x: Array, field: Array) -> Array:
    return integers.bit_field(x, field, field >> 16 & 127)


# Moves
add("mov_T", _WORDS, UNARY, np.copy)
add("cselect_T", _WORDS, "T T scc -> T", lambda a, b, scc: np.where(scc, a, b))
add("cmov_T", _WORDS, "T T scc -> T", lambda old, new, scc: np.where(scc, new, old))
add("sext_i32_i8", "", "i32 -> i32", lambda x: x.astype(np.int8))
add("sext_i32_i16", "", "i32 -> i32", lambda x: x.astype(np.int16))
for _name, _shifts in {"ll": (0, 0), "lh": (0, 16), "hl": (16, 0), "hh": (16, 16)}.items():
    add(f"pack_{_name}_b32_b16", "u32", BINARY, lambda a, b, by=_shifts: integers.pack_halves(a >> by[0], b >> by[1]))

# Arithmetic
add("add_T", "u32", "T T -> T scc", integers.add_with_carry)
add("addc_T", "u32", "T T scc -> T scc", integers.add_with_carry)
add("sub_T", "u32", "T T -> T scc", integers.subtract_with_borrow)
add("subb_T", "u32", "T T scc -> T scc", integers.subtract_with_borrow)
add("add_T", "i32", "T T -> T scc", _and_overflow(operator.add))
add("sub_T", "i32", "T T -> T scc", _and_overflow(operator.sub))
add("mul_T", "i32", BINARY, operator.mul)
add("mul_hi_T", "u32 i32", BINARY, integers.multiply_high)
add("min_T", "u32 i32", "T T -> T scc", _choosing(operator.lt))
add("max_T", "u32 i32", "T T -> T scc", _choosing(operator.ge))
add("abs_T", "i32", "T -> T scc", _and_nonzero(np.abs))
add("absdiff_T", "i32", "T T -> T scc", _and_nonzero(lambda a, b: np.abs(a - b)))
for _count in (1, 2, 3, 4):
    add(f"lshl{_count}_add_T", "u32", "T T -> T scc", lambda a, b, n=_count: integers.add_with_carry(widen(a) << n, b))

# Bits
for _name, _function in integers.BITWISE.items():
    add(f"{_name}_T", _WORDS, "T T -> T scc", _and_nonzero(_function))
add("not_T", _WORDS, "T -> T scc", _and_nonzero(operator.invert))
add("lshl_T", _WORDS, "T u32 -> T scc", _and_nonzero(shift_left))
add("lshr_T", _WORDS, "T u32 -> T scc", _and_nonzero(shift_right))
add("ashr_T", "i32 i64", "T u32 -> T scc", _and_nonzero(shift_right))
add("bfe_T", "u32 i32 u64 i64", "T u32 -> T scc", _and_nonzero(_bit_field))
add("bfm_b32", "u32", BINARY, integers.bit_mask)
add("bfm_b64", "", "u32 u32 -> u64", lambda width, offset: integers.bit_mask(widen(width), offset))
add("brev_T", _WORDS, UNARY, integers.reverse_bits)
add("bitset0_T", _WORDS, "T u32 -> T", lambda x, bit: x & ~shift_left(np.ones_like(x), bit))
add("bitset1_T", _WORDS, "T u32 -> T", lambda x, bit: x | shift_left(np.ones_like(x), bit))
add("bcnt0_i32_T", _WORDS, "T -> i32 scc", _and_nonzero(lambda x: integers.count_ones(~x)))
add("bcnt1_i32_T", _WORDS, "T -> i32 scc", _and_nonzero(integers.count_ones))
add("ff1_i32_T ctz_i32_T", _WORDS, "T -> i32", integers.trailing_zeros)
add("flbit_i32_T clz_i32_T", "b32 b64 u32 u64", "T -> i32", integers.leading_zeros)
add("flbit_i32 cls_i32", "", "i32 -> i32", integers.leading_signs)
add("flbit_i32_i64 cls_i32_i64", "", "i64 -> i32", integers.leading_signs)

# Comparisons
for _name, _test in COMPARISONS.items():
    add(f"cmp_{_name}_T", "u32 i32 u64 f16 f32", "T T -> scc", _test)
add("bitcmp0_T", _WORDS, "T u32 -> scc", lambda x, bit: shift_right(x, bit) & 1 == 0)
add("bitcmp1_T", _WORDS, "T u32 -> scc", lambda x, bit: shift_right(x, bit) & 1 == 1)

# RDNA 3.5 has floating point on the scalar unit too.
for _name in ("add", "sub", "mul", "min", "max", "fmac", "fmaak", "fmamk", "floor", "ceil", "trunc", "rndne"):
    SCALAR |= {f"{_name}_{kind}": VECTOR[f"{_name}_{kind}"] for kind in ("f16", "f32")}
for _name in ("f32_i32", "f32_u32", "i32_f32", "u32_f32", "f16_f32", "f32_f16", "pk_rtz_f16_f32"):
    SCALAR[f"cvt_{_name}"] = VECTOR[f"cvt_{_name}"]
add("cvt_hi_f32_f16", "", "u32 -> f32", lambda x: (x >> 16).astype(np.uint16).view(np.float16))

# The forms with a 16-bit constant, by their ordinary names.
_SHORT = {"movk_i32": "mov_b32", "cmovk_i32": "cmov_b32", "addk_i32": "add_i32", "mulk_i32": "mul_i32"}
_SHORT |= {f"cmpk_{test}_{kind}": f"cmp_{test}_{kind}" for test in COMPARISONS for kind in ("i32", "u32")}


def decode(instruction: Instruction, machine: Machine) -> Step | None:
    name, operands = instruction.opcode.removeprefix("s_"), instruction.operands
    if "_saveexec_" in name:
        return _save_exec(name, *operands)
    if name in _SHORT:
        value = int(operands[1].value) & 0xFFFF
        value -= 2 * (value & 0x8000) if name.endswith("i32") else 0
        name, operands = _SHORT[name], (operands[0], operands[1]._replace(value=value))
    if not (operation := SCALAR.get(name)):
        return None
    instruction.allow()
    named = sum(kind != "scc" for kind in operation.outputs)
    targets, sources = list(operands[:named]), list(operands[named:])
    if len(sources) < sum(kind != "scc" for kind in operation.inputs):  # the target is a source too
        sources = [*sources, *targets] if name.startswith("fmac_") else [*targets, *sources]
    scc = parse_operand("scc")
    readers = [reader(scc if kind == "scc" else sources.pop(0), kind) for kind in operation.inputs]
    writers = [writer(scc if kind == "scc" else targets.pop(0), kind) for kind in operation.outputs]
    compute, write = apply(operation.function, readers), write_each(writers)
    return lambda waves: write(waves, compute(waves))


def _save_exec(name: str, target: Operand, source: Operand) -> Step | None:
    logic, _, kind = name.partition("_saveexec_")
    if not (function := integers.BITWISE.get(logic)):
        return None
    mask = parse_operand("exec")
    read_source, read_exec = reader(source, kind), reader(mask, kind)
    write = write_each([writer(target, kind), writer(mask, kind), writer(parse_operand("scc"), "scc")])

    def step(waves: Waves) -> None:
        before = read_exec(waves).copy()
        after = function(read_source(waves), before)
        write(waves, (before, after, after != 0))

    return step
