"""Vector ALU instructions: a row of the table, with implicit operands and modifiers applied around it."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from emulator.assembly import Fault, Instruction, Operand, parse_operand
from emulator.isa import lanes
from emulator.isa.operands import TYPES, Field, Operation, Reader, Writer, reader, then, writer
from emulator.isa.vector_table import VECTOR
from emulator.waves import Array, Machine, Step, Waves

_ACCUMULATES = re.compile(r"fmac_|mac_|dot\dc_|dot2acc_")
# On gfx9 a 16-bit result clears the register's upper half, except in the instructions that take op_sel.
_KEEPS_UPPER_HALF = re.compile(r"(fma|mad|min3|max3|med3|div_fixup)_[fiu]16|(add|sub)_i16")
_SDWA_FIELDS = {f"BYTE_{i}": (8 * i, 8) for i in range(4)} | {"WORD_0": (0, 16), "WORD_1": (16, 16)}
_SDWA_RESTS = {"UNUSED_PAD": "zero", "UNUSED_SEXT": "sign", "UNUSED_PRESERVE": "keep"}
_MODIFIERS = ("clamp", "mul", "div", "op_sel", "src0_sel", "src1_sel", "dst_sel", "dst_unused", *lanes.DPP_MODIFIERS)


class _Halves(NamedTuple):
    """An instruction in two halves, so that a dual-issue pair can both read before either writes."""

    compute: Callable[[Waves], Any]
    write: Callable[[Waves, Any], None]


def decode(instruction: Instruction, machine: Machine) -> Step | None:
    name = instruction.opcode.removeprefix("v_")
    if name.startswith("pk_"):
        return _packed(instruction, name.removeprefix("pk_"))
    if name in ("fma_mix_f32", "fma_mixlo_f16", "fma_mixhi_f16"):
        return _mixed(instruction, name)
    if name.replace("cmpx_", "cmp_") not in VECTOR:
        return None
    compute, write = _plain(instruction, machine)
    return lambda waves: write(waves, compute(waves))


def decode_pair(first: Instruction, second: Instruction, machine: Machine) -> Step:
    x, y = _plain(first, machine), _plain(second, machine)

    def step(waves: Waves) -> None:
        results = x.compute(waves), y.compute(waves)
        x.write(waves, results[0])
        y.write(waves, results[1])

    return step


def apply(function: Callable[..., Any], readers: Sequence[Reader]) -> Callable[[Waves], Any]:
    if len(readers) == 2:  # the commonest, spared a list
        a, b = readers
        return lambda waves: function(a(waves), b(waves))
    return lambda waves: function(*[read(waves) for read in readers])


def write_each(writers: Sequence[Writer]) -> Callable[[Waves, Any], None]:
    def write(waves: Waves, results: Sequence[Array]) -> None:
        for write_one, values in zip(writers, results, strict=True):
            write_one(waves, values)

    return writers[0] if len(writers) == 1 else write


def _plain(instruction: Instruction, machine: Machine) -> _Halves:
    instruction.allow(*_MODIFIERS)
    name, modifiers = instruction.opcode.removeprefix("v_"), instruction.modifiers
    if not (operation := VECTOR.get(name.replace("cmpx_", "cmp_"))):
        raise Fault("unknown opcode")
    if "clamp" in modifiers and name.endswith("24"):  # a clamp widens the inputs, which then keep their upper byte
        raise Fault("a clamp on a 24-bit product is not modelled")
    operation, targets, sources = _with_implicit_operands(name, operation, instruction.operands)
    *source_halves, target_half = modifiers.get("op_sel", [0])
    readers = []
    for index, (operand, kind) in enumerate(zip(sources, operation.inputs, strict=True)):
        field = (16, 16) if source_halves[index : index + 1] == [1] else None
        field = _SDWA_FIELDS.get(modifiers.get(f"src{index}_sel", ""), field)
        readers.append(reader(operand, kind, field and Field(*field)))
    writers = [
        writer(operand, kind, _target_field(instruction, operand, kind, target_half, machine))
        for operand, kind in zip(targets, operation.outputs, strict=True)
    ]
    function, write = _with_output_modifiers(operation, modifiers), write_each(writers)
    if moved := lanes.data_parallel(modifiers, machine):
        readers[0], write = moved.reading(readers[0]), moved.writing(write)
    return _Halves(apply(function, readers), write)


def _with_implicit_operands(
    name: str, operation: Operation, operands: tuple[Operand, ...]
) -> tuple[Operation, tuple[Operand, ...], tuple[Operand, ...]]:
    """The operation, its targets and its sources."""
    if name.startswith("swap_"):
        return operation, operands, operands
    if name.startswith("cmpx_"):  # gfx9 names a second target, and gfx11 none
        targets, compare = (*operands[:-2], parse_operand("exec")), operation.function
        if len(targets) == 2:
            operation = Operation(lambda a, b: (compare(a, b),) * 2, ("mask", "mask"), operation.inputs)
        return operation, targets, operands[-2:]
    targets, sources = operands[: len(operation.outputs)], operands[len(operation.outputs) :]
    if _ACCUMULATES.match(name):
        sources += targets
    elif len(sources) < len(operation.inputs) and operation.inputs[-1] == "mask":
        sources += (parse_operand("vcc"),)
    return operation, targets, sources


def _target_field(instruction: Instruction, operand: Operand, kind: str, half: int, machine: Machine) -> Field | None:
    modifiers = instruction.modifiers
    if kind != "mask" and (field := _SDWA_FIELDS.get(modifiers.get("dst_sel", ""))):
        return Field(*field, _SDWA_RESTS[modifiers["dst_unused"]])
    if not kind.endswith("16"):
        return None
    keeps = machine.rdna or _KEEPS_UPPER_HALF.fullmatch(instruction.opcode.removeprefix("v_"))
    return Field(16 * (operand.half or half), 16, "keep" if keeps else "zero")


def _with_output_modifiers(operation: Operation, modifiers: dict[str, Any]) -> Callable[..., Any]:
    factor, function = modifiers.get("mul", 1) / modifiers.get("div", 1), operation.function
    if factor == 1 and "clamp" not in modifiers:
        return function
    if len(operation.outputs) > 1 or operation.outputs[0] == "mask":
        raise Fault("an output modifier on a mask is not modelled")
    dtype = TYPES[operation.outputs[0]]
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        return lambda *values: function(*(x.astype(np.int64) for x in values)).clip(limits.min, limits.max)
    if "clamp" in modifiers:
        return lambda *values: np.nan_to_num((function(*values).astype(dtype) * factor).clip(0, 1))
    return lambda *values: function(*values).astype(dtype) * factor


def _packed(instruction: Instruction, name: str) -> Step | None:
    """Two operations at once: on the halves of a register, or on a pair of registers for 32-bit types."""
    instruction.allow("op_sel", "op_sel_hi", "neg_lo", "neg_hi", "clamp")
    if not (operation := VECTOR.get(name)):
        return None
    modifiers, kind = instruction.modifiers, operation.outputs[0]
    _, (target,), sources = _with_implicit_operands(name, operation, instruction.operands)
    function = _with_output_modifiers(operation, modifiers)

    def part(side: int) -> tuple[Callable[[Waves], Array], Writer]:
        chosen = modifiers.get(("op_sel", "op_sel_hi")[side], [side] * 3)
        negated = modifiers.get(("neg_lo", "neg_hi")[side], [0] * 3)
        signed = [source._replace(negated=bool(negated[i])) for i, source in enumerate(sources)]
        if name == "mov_b32":  # each result has a source of its own
            readers = [reader(signed[side].word(modifiers.get("op_sel", [0, 0])[side]), kind)]
        elif kind.endswith("32"):
            readers = [reader(source.word(chosen[i]), kind) for i, source in enumerate(signed)]
        else:
            readers = [
                reader(source, operation.inputs[i], Field(16 * chosen[i], 16)) for i, source in enumerate(signed)
            ]
            return apply(function, readers), writer(target, kind, Field(16 * side, 16))
        return apply(function, readers), writer(target.word(side), kind)

    (low, write_low), (high, write_high) = part(0), part(1)

    def step(waves: Waves) -> None:
        results = low(waves), high(waves)
        write_low(waves, results[0])
        write_high(waves, results[1])

    return step


def _mixed(instruction: Instruction, name: str) -> Step:
    """A float32 multiply-add. op_sel_hi marks the sources that are float16, and op_sel chooses their halves."""
    instruction.allow("op_sel", "op_sel_hi", "clamp")
    (target, *sources), modifiers = instruction.operands, instruction.modifiers
    halves, narrow = modifiers.get("op_sel", [0] * 3), modifiers.get("op_sel_hi", [0] * 3)
    readers = [
        reader(source, "f16", Field(16, 16) if halves[i] else None) if narrow[i] else reader(source, "f32")
        for i, source in enumerate(sources)
    ]
    compute = apply(_with_output_modifiers(VECTOR["fma_f32"], modifiers), readers)
    if name == "fma_mix_f32":
        write = writer(target, "f32")
    else:
        compute = then(compute, lambda values: values.astype(np.float32))
        write = writer(target, "f16", Field(16 * ("hi" in name), 16))
    return lambda waves: write(waves, compute(waves))
