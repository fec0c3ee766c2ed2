"""Reading and writing operands as typed arrays. Each function decides once, and returns what to call each time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from emulator.assembly import EXEC, Fault, Operand
from emulator.waves import Array, Waves

Reader = Callable[[Waves], Array]
Writer = Callable[[Waves, Array], None]

# By the suffixes of opcodes. There are two more: "mask", a bit for each lane, and "scc", the condition code.
TYPES = {f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "uif" for bits in (16, 32, 64)}
TYPES |= {f"b{bits}": TYPES[f"u{bits}"] for bits in (16, 32, 64)}


class Field(NamedTuple):
    """Some bits of a 32-bit register. `rest` says what a write does to the others."""

    shift: int
    bits: int
    rest: str = "keep"  # or "zero" or "sign"


class Operation(NamedTuple):
    """A row of an instruction table: `function` maps arrays of the `inputs` types to those of the `outputs`."""

    function: Callable[..., Any]
    outputs: tuple[str, ...]
    inputs: tuple[str, ...]


class Table(dict[str, Operation]):
    def add(self, names: str, types: str, signature: str, function: Callable[..., Any]) -> None:
        """A row for each of `names` in each of `types`. T stands for the type, and a signature is "T T -> T"."""
        for name in names.split():
            for kind in types.split() or [""]:
                inputs, outputs = (tuple(part.split()) for part in signature.replace("T", kind).split("->"))
                self[name.replace("T", kind)] = Operation(function, outputs, inputs)


def registers(waves: Waves, operand: Operand) -> Array:
    """A view of a range of vector registers, as (register, wave, lane)."""
    file = waves.vectors if operand.kind == "v" else waves.accumulators
    return file[operand.first : operand.first + operand.count]


def _constant(value: int | float, dtype: np.dtype[Any]) -> Array:
    size = dtype.itemsize
    if isinstance(value, float):
        return np.full((1, 1), value, f"f{size}").view(f"u{size}")
    if dtype == np.float64 and 64 < value < 2**32:
        value <<= 32  # a literal holds a double's upper half
    return np.full((1, 1), value % 2 ** (8 * size), f"u{size}")


def _bits_reader(operand: Operand, dtype: np.dtype[Any]) -> Reader:
    """The operand's 32 or 64 bits, unsigned."""
    first, wide = operand.first, dtype.itemsize == 8
    if operand.kind in ("constant", "none"):
        narrow_float = dtype.itemsize == 2 and isinstance(operand.value, float)
        bits = _constant(operand.value, dtype if wide or narrow_float else TYPES["u32"])
        bits = bits if wide else bits.astype(np.uint32)
        return lambda waves: bits
    if operand.kind == "s":
        if wide:
            return lambda waves: waves.scalars[:, first : first + 2].copy().view(np.uint64)
        return lambda waves: waves.scalars[:, first : first + 1]
    if wide:
        low, high = (_bits_reader(operand.word(index), TYPES["u32"]) for index in (0, 1))
        return lambda waves: high(waves).astype(np.uint64) << 32 | low(waves)
    if operand.kind == "a":
        return lambda waves: waves.accumulators[first]
    return lambda waves: waves.vectors[first]


def then(read: Reader, change: Callable[[Array], Array]) -> Reader:
    return lambda waves: change(read(waves))


def reader(operand: Operand, kind: str, field: Field | None = None) -> Reader:
    # The constants 1 and 1.0 are equal as keys, and have different bits.
    return _reader(operand, type(operand.value), kind, field)


@functools.cache
def _reader(operand: Operand, _: type, kind: str, field: Field | None) -> Reader:
    if kind == "mask":
        if operand.kind == "s":
            return lambda waves: waves.mask(operand.first)
        return lambda waves: (int(operand.value) % 2**64 >> np.arange(waves.shape[1], dtype=np.uint64))[None] & 1 > 0
    dtype = TYPES["u32" if kind == "scc" else kind]
    read, sign = _bits_reader(operand, dtype), 1 << 8 * dtype.itemsize - 1
    if field := Field(16, 16) if operand.half else field:
        above, below = 32 - field.shift - field.bits, 32 - field.bits
        as_type = np.int32 if operand.sign_extended else np.uint32
        read = then(read, lambda bits: ((bits << above).view(as_type) >> below).view(np.uint32))
    if dtype.itemsize == 2:
        read = then(read, lambda bits: bits.astype(np.uint16))
    if operand.absolute:
        read = then(read, lambda bits: bits & sign - 1)
    if operand.negated:
        read = then(read, lambda bits: bits ^ sign)
    return read if dtype.kind == "u" else lambda waves: read(waves).view(dtype)


@functools.cache
def writer(operand: Operand, kind: str, field: Field | None = None) -> Writer:
    """Values are rounded or wrapped to the type. Only active lanes are written, and a mask has 0 for the others."""
    if operand.kind == "none":
        return lambda waves, values: None
    if operand.kind == "constant":
        raise Fault("a constant is written to")
    if kind == "mask":
        write_words = _scalar_writer(operand)
        return lambda waves, values: write_words(
            waves, np.packbits(waves.spread(values & waves.active), axis=1, bitorder="little").view(np.uint32)
        )
    dtype = TYPES["u32" if kind == "scc" else kind]
    if operand.kind == "s":
        write_words = _scalar_writer(operand)
        if dtype.itemsize == 2:
            return lambda waves, values: write_words(waves, values.astype(dtype).view(np.uint16))
        return lambda waves, values: write_words(waves, values.astype(dtype, order="C").view(np.uint32))
    if dtype.itemsize == 8:
        return _wide_writer(operand, dtype)
    if field:
        return _field_writer(operand, dtype, field)
    first = operand.first
    if operand.kind == "a":
        return lambda waves, values: np.copyto(waves.accumulators[first].view(dtype), values, "unsafe", waves.active)
    return lambda waves, values: np.copyto(waves.vectors[first].view(dtype), values, "unsafe", waves.active)


def _scalar_writer(operand: Operand) -> Writer:
    first, changes_exec = operand.first, operand.first in (EXEC, EXEC + 1)

    def write(waves: Waves, words: Array) -> None:
        waves.scalars[:, first : first + words.shape[1]] = words
        if changes_exec:
            waves.reread_exec()

    return write


def _wide_writer(operand: Operand, dtype: np.dtype[Any]) -> Writer:
    low, high = writer(operand.word(0), "u32"), writer(operand.word(1), "u32")

    def write(waves: Waves, values: Array) -> None:
        bits = values.astype(dtype, copy=False).view(np.uint64)
        low(waves, bits)
        high(waves, bits >> 32)

    return write


def _field_writer(operand: Operand, dtype: np.dtype[Any], field: Field) -> Writer:
    whole = operand._replace(half=None)
    read_word, write_word = reader(whole, "u32"), writer(whole, "u32")
    below, others = 32 - field.bits, 0xFFFFFFFF ^ (1 << field.bits) - 1 << field.shift
    as_type = np.int32 if field.rest == "sign" else np.uint32

    def write(waves: Waves, values: Array) -> None:
        bits = values.astype(dtype, copy=False).view(f"u{dtype.itemsize}").astype(np.uint32)
        bits = ((bits << below).view(as_type) >> below).view(np.uint32) << field.shift
        write_word(waves, bits | read_word(waves) & others if field.rest == "keep" else bits)

    return write
