"""Runs a grid of workgroups: their first registers, the order of their waves, branches and barriers."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from emulator.assembly import EXEC, SCALARS, SCC, Fault
from emulator.memory import GlobalMemory, LocalMemory, Memories, Region
from emulator.program import Program, located
from emulator.waves import Array, Waves, join

_LANES_AT_ONCE = 1 << 14  # enough to hide the cost of a NumPy call, and few enough to stay in the cache
_MOST_BLOCKS = 200_000  # basic blocks that one batch of workgroups may run before it counts as hung


class Schedule(NamedTuple):
    """How a workgroup's waves take turns between two barriers, and the byte that unwritten registers and LDS hold.

    A wave is even or odd by the count of ones in its number. Triton lays tiles out by those bits, so waves that
    exchange data nearly always fall on both sides. A turn for each wave would cost up to ten times as much.
    """

    order: Literal["in step", "even first", "odd first"]
    fill: int


@dataclass(frozen=True)
class Dispatch:
    program: Program
    grid: tuple[int, int, int]
    waves: int  # in a workgroup
    lds_bytes: int
    arguments: Region
    memory: GlobalMemory

    def run(self, schedule: Schedule) -> None:
        total, numbers = math.prod(self.grid), np.arange(self.waves)
        is_odd = np.array([number.bit_count() % 2 == 1 for number in range(self.waves)])
        even, odd = numbers[~is_odd], numbers[is_odd]
        turns = {"in step": [numbers], "even first": [even, odd], "odd first": [odd[::-1], even[::-1]]}
        teams = [team for team in turns[schedule.order] if len(team)]
        at_once = max(1, _LANES_AT_ONCE // (len(teams[0]) * self.program.machine.lanes))
        workgroups = np.arange(total)[:: -1 if schedule.order == "odd first" else 1]
        with np.errstate(all="ignore"):
            for first in range(0, total, at_once):
                self._run_batch(workgroups[first : first + at_once], teams, schedule.fill)

    def _run_batch(self, workgroups: Array, teams: list[Array], fill: int) -> None:
        """A team is some waves of every workgroup in the batch. Each runs to its next barrier, and then the next."""
        threads = len(workgroups) * self.waves * self.program.machine.lanes
        memories = Memories(
            self.memory,
            LocalMemory("LDS", len(workgroups), self.lds_bytes, fill),
            LocalMemory("scratch memory", threads, self.program.descriptor["private_segment_fixed_size"], fill),
        )
        waiting = [{0: [self._start(workgroups, team, memories, fill)]} for team in teams]
        runner = _Runner(self.program)
        while any(waiting):
            waiting = [runner.to_barrier(team) for team in waiting]

    def _start(self, workgroups: Array, team: Array, memories: Memories, fill: int) -> Waves:
        descriptor, lanes = self.program.descriptor, self.program.machine.lanes
        slots, numbers = np.repeat(np.arange(len(workgroups)), len(team)), np.tile(team, len(workgroups))
        unwritten, registers = fill * 0x01010101, descriptor["next_free_vgpr"]
        plain = descriptor.get("accum_offset", registers)
        vectors, accumulators = (
            np.full((count, len(slots), lanes), unwritten, np.uint32) for count in (plain, max(registers - plain, 0))
        )
        in_workgroup = numbers[:, None] * lanes + np.arange(lanes)
        vectors[0] = in_workgroup

        scalars = np.full((len(slots), SCALARS), unwritten, np.uint32)
        scalars[:, EXEC : EXEC + 2], scalars[:, SCC] = (0xFFFFFFFF, 0xFFFFFFFF * (lanes == 64)), fill & 1
        user = self._user_registers(unwritten)
        scalars[:, : len(user)] = user
        position = np.unravel_index(workgroups[slots], self.grid, order="F")
        given = [x for x, axis in zip(position, "xyz", strict=True) if descriptor[f"system_sgpr_workgroup_id_{axis}"]]
        for register, coordinate in enumerate(given, descriptor["user_sgpr_count"]):
            scalars[:, register] = coordinate
        threads = slots[:, None] * self.waves * lanes + in_workgroup
        return Waves(vectors, accumulators, scalars, slots[:, None], threads, memories)

    def _user_registers(self, unwritten: int) -> list[int]:
        descriptor, words = self.program.descriptor, []
        for name in ("dispatch_ptr", "queue_ptr", "kernarg_segment_ptr", "dispatch_id"):
            if descriptor.get(f"user_sgpr_{name}"):
                high, low = divmod(self.arguments.address, 2**32)
                words += [low, high] if name == "kernarg_segment_ptr" else [unwritten] * 2
        first, count = (descriptor.get(f"user_sgpr_kernarg_preload_{name}", 0) for name in ("offset", "length"))
        return words + self.arguments.data.view(np.uint32)[first : first + count].tolist()


class _Runner:
    def __init__(self, program: Program) -> None:
        self._program, self._blocks_left = program, _MOST_BLOCKS

    def to_barrier(self, positions: dict[int, list[Waves]]) -> dict[int, list[Waves]]:
        """Runs waves, keyed by their blocks, until each has ended or passed a barrier. Returns the latter."""
        ready, passed = defaultdict(list, positions), defaultdict(list)
        while ready:
            index = min(ready)  # the hindmost go first, so that waves which parted at a branch meet again
            waves, block = join(ready.pop(index)), self._program.blocks[index]
            self._blocks_left -= 1
            if not self._blocks_left:
                raise Fault("the kernel does not finish")
            for step, line in block.steps:
                try:
                    step(waves)
                except Fault as fault:
                    raise located(fault, line) from None
            if block.label:
                taken = block.condition(waves) if block.condition else np.True_
                for goal, chosen in ((self._program.labels[block.label], taken), (index + 1, ~taken)):
                    if chosen.any():
                        ready[goal].append(waves if chosen.all() else waves.select(chosen))
            elif block.ending != "s_endpgm":
                (passed if block.ending else ready)[index + 1].append(waves)
        return passed
