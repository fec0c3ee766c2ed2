"""Moving values between the lanes of a wave: DPP, permutes, swizzles, and single lanes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from emulator.assembly import Fault, Instruction
from emulator.isa import integers
from emulator.isa.operands import Reader, reader, registers, writer
from emulator.waves import Array, Machine, Step, Waves

# The lane that each lane reads, or one outside the wave for none. A row is 16 lanes.
_DPP: dict[str, Callable[[Array, Any], Array]] = {
    "quad_perm": lambda lane, order: lane & ~3 | np.array(order)[lane & 3],
    "dpp8": lambda lane, order: lane & ~7 | np.array(order)[lane & 7],
    "row_shl": lambda lane, by: np.where(lane % 16 + by < 16, lane + by, -1),
    "row_shr": lambda lane, by: np.where(lane % 16 >= by, lane - by, -1),
    "row_ror": lambda lane, by: lane & ~15 | lane - by & 15,
    "row_mirror": lambda lane, _: lane ^ 15,
    "row_half_mirror": lambda lane, _: lane ^ 7,
    "row_xmask": lambda lane, mask: lane ^ mask,
    "row_share": lambda lane, source: lane & ~15 | source,
    "row_newbcast": lambda lane, source: lane & ~15 | source,
    "row_bcast": lambda lane, last: (lane & ~last) - 1,
    "wave_shl": lambda lane, by: lane + by,
    "wave_shr": lambda lane, by: lane - by,
    "wave_rol": lambda lane, by: (lane + by) % len(lane),
    "wave_ror": lambda lane, by: (lane - by) % len(lane),
}
DPP_MODIFIERS = (*_DPP, "row_mask", "bank_mask", "bound_ctrl", "fi")


@dataclass(frozen=True)
class DataParallel:
    """DPP. A lane whose source is missing or inactive reads 0 with `bound_ctrl`, and otherwise writes nothing."""

    sources: Array
    exists: Array
    enabled: Array
    bound_ctrl: bool
    fetches_inactive: bool

    def _valid(self, waves: Waves) -> Array:
        if waves.active is True or self.fetches_inactive:
            return self.exists
        return self.exists & waves.spread(waves.active)[:, self.sources]

    def reading(self, read: Reader) -> Reader:
        return lambda waves: np.where(self._valid(waves), waves.spread(read(waves)).take(self.sources, axis=1), 0)

    def writing(self, write: Callable[[Waves, Any], None]) -> Callable[[Waves, Any], None]:
        def write_enabled(waves: Waves, results: Any) -> None:
            active = waves.active
            waves.active = waves.spread(active & self.enabled & (self.bound_ctrl | self._valid(waves)))
            write(waves, results)
            waves.reread_exec()

        return write if self.bound_ctrl and self.enabled.all() else write_enabled


def data_parallel(modifiers: dict[str, Any], machine: Machine) -> DataParallel | None:
    if not (pattern := next((name for name in modifiers if name in _DPP), None)):
        return None
    lane = np.arange(machine.lanes)
    sources = _DPP[pattern](lane, modifiers[pattern])
    enabled = modifiers.get("row_mask", 15) >> lane // 16 & modifiers.get("bank_mask", 15) >> lane // 4 % 4 & 1 > 0
    bound_ctrl = "bound_ctrl" in modifiers or pattern == "dpp8"
    exists = (sources >= 0) & (sources < machine.lanes)
    return DataParallel(sources % machine.lanes, exists, enabled, bound_ctrl, bool(modifiers.get("fi")))


def _gather(waves: Waves, values: Array | bool, sources: Array) -> Array:
    return np.take_along_axis(waves.spread(values), sources.astype(np.intp) % waves.shape[1], axis=1)


def _from_active(waves: Waves, values: Array, sources: Array) -> Array:
    """An inactive lane gives 0."""
    return _gather(waves, values if waves.active is True else values * waves.active, sources)


def _swizzle_sources(lane: Array, pattern: str) -> Array:
    mode, *arguments = pattern.removeprefix("swizzle(").removesuffix(")").split(",")
    if mode == "BITMASK_PERM":  # each bit of the lane's number becomes 0 or 1, is preserved, or is inverted
        letters = arguments[0].strip('"')
        kept, flipped = (sum(16 >> i for i, c in enumerate(letters) if c in chosen) for chosen in ("pi", "1i"))
        return lane & (32 | kept) ^ flipped
    numbers = [int(argument) for argument in arguments]
    if mode == "QUAD_PERM":
        return _DPP["quad_perm"](lane, numbers)
    if mode == "BROADCAST":
        return lane & -numbers[0] | numbers[1]
    if mode in ("SWAP", "REVERSE"):
        return lane ^ numbers[0] - (mode == "REVERSE")
    raise Fault(f"unknown swizzle {pattern}")


def _swizzle(instruction: Instruction, lane: Array, read: Reader) -> Reader:
    instruction.allow("offset")
    sources = _swizzle_sources(lane, str(instruction.modifiers.get("offset", "swizzle(BROADCAST,32,0)")))
    return lambda waves: _from_active(waves, read(waves), sources)


def _pull(instruction: Instruction, lane: Array, address: Reader, read: Reader) -> Reader:
    instruction.allow("offset")
    offset = instruction.modifiers.get("offset", 0)
    return lambda waves: _from_active(waves, read(waves), address(waves) + offset >> 2)


def _push(instruction: Instruction, lane: Array, address: Reader, read: Reader) -> Reader:
    instruction.allow("offset")
    offset = instruction.modifiers.get("offset", 0)

    def push(waves: Waves) -> Array:
        senders, received = np.nonzero(waves.spread(waves.active)), np.zeros(waves.shape, np.uint32)
        received[senders[0], (address(waves)[senders] + offset >> 2) % lane.size] = read(waves)[senders]
        return received

    return push


def _permute_rows(instruction: Instruction, lane: Array, read: Reader, low: Reader, high: Reader) -> Reader:
    """Sixteen 4-bit selectors choose within the lane's own row, or for permlanex16 within the other."""
    instruction.allow("op_sel")
    fetches_inactive, bound_ctrl = instruction.modifiers.get("op_sel", [0, 0])[:2]
    row = lane & ~15 ^ 16 * ("x16" in instruction.opcode)
    old = reader(instruction.operands[0], "u32")

    def permute(waves: Waves) -> Array:
        sources = row | np.where(lane & 8, high(waves), low(waves)) >> 4 * (lane & 7) & 15
        values = _gather(waves, read(waves), sources)
        if fetches_inactive or waves.active is True:
            return values
        return np.where(_gather(waves, waves.active, sources), values, 0 if bound_ctrl else old(waves))

    return permute


def _read_lane(instruction: Instruction, lane: Array, read: Reader, which: Reader) -> Reader:
    return lambda waves: _gather(waves, read(waves), which(waves))


def _read_first_lane(instruction: Instruction, lane: Array, read: Reader) -> Reader:
    return lambda waves: _gather(waves, read(waves), waves.spread(waves.active).argmax(1)[:, None])


def _count_lower_lanes(instruction: Instruction, lane: Array, mask: Reader, start: Reader) -> Reader:
    lower = ((1 << (lane - 32 * ("_hi_" in instruction.opcode)).clip(0, 32)) - 1).astype(np.uint32)
    return lambda waves: integers.count_ones(mask(waves) & lower) + start(waves)


_MOVES: dict[str, Callable[..., Reader]] = {
    "ds_swizzle_b32": _swizzle,
    "ds_bpermute_b32": _pull,
    "ds_permute_b32": _push,
    "v_permlane16_b32": _permute_rows,
    "v_permlanex16_b32": _permute_rows,
    "v_readlane_b32": _read_lane,
    "v_readfirstlane_b32": _read_first_lane,
    "v_mbcnt_lo_u32_b32": _count_lower_lanes,
    "v_mbcnt_hi_u32_b32": _count_lower_lanes,
}


def decode(instruction: Instruction, machine: Machine) -> Step | None:
    if instruction.opcode not in (*_MOVES, "v_writelane_b32"):
        return None
    (target, *sources), lane = instruction.operands, np.arange(machine.lanes)[None]
    readers = [reader(source, "u32") for source in sources]
    if instruction.opcode == "v_writelane_b32":  # whatever EXEC says
        read, which = readers
        return lambda waves: np.copyto(registers(waves, target)[0], read(waves), where=lane == which(waves) % lane.size)
    compute, write = _MOVES[instruction.opcode](instruction, lane, *readers), writer(target, "u32")
    return lambda waves: write(waves, compute(waves))
