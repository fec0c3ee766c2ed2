"""Loads, stores and atomics, on global memory (scalar, global and buffer forms), LDS and scratch memory."""

import operator
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from emulator.assembly import Fault, Instruction, Operand
from emulator.isa import floats, integers
from emulator.isa.operands import TYPES, Field, reader, registers, writer
from emulator.memory import GlobalMemory, LocalMemory, cell_type
from emulator.waves import Array, Machine, Step, Waves

_SIZES = {"byte": 1, "short": 2, "dword": 4} | {f"dwordx{count}": 4 * count for count in (2, 3, 4, 8, 16)}
_SIZES |= {f"b{bits}": bits // 8 for bits in (8, 16, 32, 64, 96, 128, 256, 512)}
_SIZES |= {"ubyte": 1, "sbyte": 1, "ushort": 2, "sshort": 2, "u8": 1, "i8": 1, "u16": 2, "i16": 2}
_SIGNED = ("sbyte", "sshort", "i8", "i16")
_NEGATIVE = 0xC0000000  # a buffer offset; Triton gives masked lanes 0x80000000
_CACHE_POLICIES = ("glc", "slc", "dlc", "sc0", "sc1", "nt")

_TRANSFER = re.compile(
    r"(?P<space>s|global|flat|buffer|scratch|ds)_(?P<verb>load|read|store|write)"
    r"(?P<pair>2|_2addr)?(?P<stride>st64|_stride64)?(?:_d16(?:_hi)?)?_(?P<size>[a-z0-9]+)(?:_d16(?:_hi)?)?"
)
_ATOMIC = re.compile(
    r"(?P<space>global|flat|buffer|ds)(?:_atomic)?_(?P<sign>[su](?=min|max))?(?P<name>[a-z]+)(?P<returns>_rtn)?"
    r"(?:_(?P<kind>[buif](?:32|64)|x2))?"
)
_UPDATES: dict[str, Callable[..., Array]] = {
    "add": operator.add,
    "sub": operator.sub,
    "min": floats.minimum,
    "max": floats.maximum,
    **{name: integers.BITWISE[name] for name in ("and", "or", "xor")},
    **dict.fromkeys(("swap", "wrxchg", "storexchg"), lambda old, new: new),
    "cmpswap": lambda old, new, expected: np.where(old == expected, new, old),
}


class _Access(NamedTuple):
    memory: GlobalMemory | LocalMemory
    addresses: Array  # one for each lane that takes part
    lanes: Array | bool  # which do; True for all


_Locate = Callable[[Waves], _Access]


def _of_lanes(waves: Waves, values: Array, lanes: Array | bool) -> Array:
    return waves.spread(values).reshape(-1) if lanes is True else waves.spread(values)[lanes]


def _global(operands: list[Operand], offset: int, size: int) -> _Locate:
    """A 64-bit address in each lane, or a scalar base and a 32-bit offset in each lane."""
    has_base = len(operands) > 1 and operands[1].kind == "s"
    read, read_base = reader(operands[0], "u32" if has_base else "i64"), reader(operands[-1], "i64")

    def locate(waves: Waves) -> _Access:
        addresses = read(waves) + (read_base(waves) + offset if has_base else offset)
        return _Access(waves.memories.device, _of_lanes(waves, addresses, waves.active), waves.active)

    return locate


def _buffer(operands: list[Operand], offset: int, size: int) -> _Locate:
    """Past the descriptor's length, a load gives 0 and a store is dropped. Triton masks lanes that way."""
    in_lane, descriptor, in_wave = operands
    read_offset, read_scalar_offset = reader(in_lane, "u32"), reader(in_wave, "u32")
    read_base, read_length = reader(descriptor, "i64"), reader(descriptor.word(2), "u32")

    def locate(waves: Waves) -> _Access:
        offsets = read_offset(waves) + offset
        if offsets.max() >= _NEGATIVE and (below := (offsets * waves.active).max()) >= _NEGATIVE:
            raise Fault(f"access before a pointer, which the hardware would drop: offset {int(below) - 2**32:,}")
        lanes = waves.spread((offsets < read_length(waves)) & waves.active)
        addresses = (read_base(waves) & 2**48 - 1) + read_scalar_offset(waves) + offsets
        return _Access(waves.memories.device, _of_lanes(waves, addresses, lanes), lanes)

    return locate


def _local(waves: Waves, memory: LocalMemory, owners: Array, offsets: Array, size: int) -> _Access:
    memory.check(_of_lanes(waves, offsets, waves.active), size)
    return _Access(memory, _of_lanes(waves, owners * memory.size + offsets, waves.active), waves.active)


def _lds(operands: list[Operand], offset: int, size: int) -> _Locate:
    read = reader(operands[0], "u32")

    def locate(waves: Waves) -> _Access:
        return _local(waves, waves.memories.lds, waves.workgroups, read(waves) + offset, size)

    return locate


def _scratch(operands: list[Operand], offset: int, size: int) -> _Locate:
    in_lane, in_wave = (reader(operand, "u32") for operand in operands)

    def locate(waves: Waves) -> _Access:
        offsets = in_lane(waves) + in_wave(waves) + offset % 2**32
        return _local(waves, waves.memories.scratch, waves.threads, offsets, size)

    return locate


_SPACES = {"global": _global, "flat": _global, "buffer": _buffer, "ds": _lds, "scratch": _scratch}


def _to_lanes(waves: Waves, cells: Array, lanes: Array | bool) -> Array:
    if lanes is True:
        return cells.reshape(waves.shape)
    spread = np.zeros(waves.shape, cells.dtype)
    spread[lanes] = cells
    return spread


def _write_words(waves: Waves, target: Operand, cells: Array) -> None:
    words = cells[..., None].view(np.uint32).transpose(2, 0, 1)
    np.copyto(registers(waves, target), words, where=waves.active)


def _read_cells(waves: Waves, source: Operand, lanes: Array | bool) -> Array:
    words = np.ascontiguousarray(registers(waves, source).transpose(1, 2, 0))
    return _of_lanes(waves, words.view(cell_type(4 * source.count))[..., 0], lanes)


def _load(opcode: str, size_name: str, target: Operand, places: list[_Locate]) -> Step:
    size = _SIZES[size_name]
    narrow = np.dtype(f"{'i' if size_name in _SIGNED else 'u'}{min(size, 4)}")
    half = Field(16 * ("d16_hi" in opcode), 16) if "d16" in opcode else None
    write_narrow = writer(target, "u32", half)
    count = target.count // len(places)
    targets = [target._replace(first=target.first + index * count, count=count) for index in range(len(places))]

    def step(waves: Waves) -> None:
        accesses = [locate(waves) for locate in places]  # before a result overwrites the address
        for part, (memory, addresses, lanes) in zip(targets, accesses, strict=True):
            cells = _to_lanes(waves, memory.load(addresses, size), lanes)
            if size < 4:
                write_narrow(waves, cells.view(narrow))
            else:
                _write_words(waves, part, cells)

    return step


def _store(opcode: str, size: int, sources: list[Operand], places: list[_Locate]) -> Step:
    read_narrow = reader(sources[0], "u16", Field(16, 16) if "d16_hi" in opcode else None)

    def step(waves: Waves) -> None:
        for source, locate in zip(sources, places, strict=True):
            memory, addresses, lanes = locate(waves)
            if size < 4:
                memory.store(addresses, _of_lanes(waves, read_narrow(waves), lanes).astype(cell_type(size)))
            else:
                memory.store(addresses, _read_cells(waves, source, lanes))

    return step


def _scalar_load(instruction: Instruction, size: int) -> Step:
    target, base, offset = instruction.operands
    read_base, read_offset = reader(base, "i64"), reader(offset, "i32" if offset.kind == "constant" else "u32")
    more = instruction.modifiers.get("offset", 0)

    def step(waves: Waves) -> None:
        addresses = read_base(waves) + read_offset(waves) + more & ~3
        cells = waves.memories.device.load(addresses[:, 0], size)
        waves.scalars[:, target.first : target.first + target.count] = cells[:, None].view(np.uint32)

    return step


def _transfer(instruction: Instruction, name: re.Match[str]) -> Step:
    space, size, modifiers = name["space"], _SIZES[name["size"]], instruction.modifiers
    instruction.allow("offset", "offset0", "offset1", "offen", *_CACHE_POLICIES)
    if space == "s":
        return _scalar_load(instruction, size)
    offsets = [modifiers.get("offset", 0)]
    if name["pair"]:
        offsets = [modifiers.get(f"offset{index}", 0) * size * (64 if name["stride"] else 1) for index in (0, 1)]
    operands, loads = list(instruction.operands), name["verb"] in ("load", "read")
    data = [operands.pop(0 if loads or space == "buffer" else 1) for _ in range(1 if loads else len(offsets))]
    places = [_SPACES[space](operands, offset, size) for offset in offsets]
    if loads:
        return _load(instruction.opcode, name["size"], data[0], places)
    return _store(instruction.opcode, size, data, places)


def _atomic(instruction: Instruction, name: re.Match[str]) -> Step:
    instruction.allow("offset", "offen", *_CACHE_POLICIES)
    space, operands, update = name["space"], list(instruction.operands), _UPDATES[name["name"]]
    kind = name["kind"] or "u32"
    if kind in ("u32", "x2"):  # gfx9 puts the sign first
        kind = ("i" if name["sign"] == "s" else "u") + ("64" if kind == "x2" else "32")
    dtype = TYPES[kind]
    returns = name["returns"] or instruction.modifiers.keys() & {"glc", "sc0"}
    target = operands[0] if space == "buffer" or not returns else operands.pop(0)
    source = operands.pop(0 if space == "buffer" else 1)
    locate = _SPACES[space](operands, instruction.modifiers.get("offset", 0), dtype.itemsize)

    def step(waves: Waves) -> None:
        memory, addresses, lanes = locate(waves)
        arguments = _read_cells(waves, source, lanes)[:, None].view(dtype)
        old, waiting = np.empty(len(addresses), dtype), np.arange(len(addresses))
        while len(waiting):  # one lane for each address at a time
            firsts = np.unique(addresses[waiting], return_index=True)[1]
            now, waiting = waiting[firsts], np.delete(waiting, firsts)
            old[now] = memory.load(addresses[now], dtype.itemsize).view(dtype)
            memory.store(addresses[now], update(old[now], *arguments[now].T).view(cell_type(dtype.itemsize)))
        if dtype.kind == "f" and name["name"] == "add" and isinstance(memory, GlobalMemory):
            for region, _ in memory.split(addresses, dtype.itemsize):
                region.summed_in_any_order = True
        if returns:
            _write_words(waves, target._replace(count=dtype.itemsize // 4), _to_lanes(waves, old, lanes))

    return step


def decode(instruction: Instruction, machine: Machine) -> Step | None:
    if (name := _TRANSFER.fullmatch(instruction.opcode)) and name["size"] in _SIZES:
        return _transfer(instruction, name)
    if (name := _ATOMIC.fullmatch(instruction.opcode)) and name["name"] in _UPDATES:
        return _atomic(instruction, name)
    return None
