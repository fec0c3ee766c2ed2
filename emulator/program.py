"""A kernel decoded once, into basic blocks of steps."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from emulator.assembly import EXEC, SCC, VCC, Fault, Line, parse_instruction, parse_listing
from emulator.isa import lanes, matrix, scalar, transfers, vector
from emulator.waves import Array, Machine, Step, Waves

# These only wait, hint or act on caches. Here every instruction has finished before the next one starts.
_NO_EFFECT = (
    *("s_waitcnt", "s_delay_alu", "s_nop", "v_nop", "s_sleep", "s_clause", "s_setprio", "s_set_inst_prefetch_distance"),
    *("buffer_gl0_inv", "buffer_gl1_inv", "buffer_inv", "buffer_wbl2", "s_dcache_inv", "s_dcache_wb", "s_code_end"),
    "s_sendmsg sendmsg(MSG_DEALLOC_VGPRS)",
)
_CONDITIONS: dict[str, Callable[[Waves], Array]] = {
    "s_cbranch_scc0": lambda waves: waves.scalars[:, SCC] == 0,
    "s_cbranch_scc1": lambda waves: waves.scalars[:, SCC] != 0,
    "s_cbranch_vccz": lambda waves: ~waves.mask(VCC).any(1),
    "s_cbranch_vccnz": lambda waves: waves.mask(VCC).any(1),
    "s_cbranch_execz": lambda waves: ~waves.mask(EXEC).any(1),
    "s_cbranch_execnz": lambda waves: waves.mask(EXEC).any(1),
}
# What the instructions take for granted: round to nearest, subnormals kept, IEEE NaNs, no stack and no static LDS.
_MODES = {
    "float_round_mode_32": 0,
    "float_round_mode_16_64": 0,
    "float_denorm_mode_32": 3,
    "float_denorm_mode_16_64": 3,
}
_MODES |= {"ieee_mode": 1, "dx10_clamp": 1, "fp16_overflow": 0, "uses_dynamic_stack": 0, "group_segment_fixed_size": 0}


@dataclass
class Block:
    steps: list[tuple[Step, Line]] = field(default_factory=list)
    ending: str = ""  # the opcode of a branch, s_barrier or s_endpgm; empty if it runs on into the next block
    label: str = ""  # where a branch goes
    condition: Callable[[Waves], Array] | None = None


class Program:
    """Decodes every instruction, so an unknown one is a fault even where no wave would reach it."""

    def __init__(self, assembly: str) -> None:
        listing = parse_listing(assembly)
        self.descriptor, self.arguments = listing.descriptor, listing.arguments
        if changed := [name for name, value in _MODES.items() if self.descriptor.get(name, value) != value]:
            raise Fault(f"this value of {', '.join(changed)} is not modelled")
        rdna = "wavefront_size32" in self.descriptor
        self.machine = Machine(32 if self.descriptor.get("wavefront_size32") else 64, rdna)
        self.blocks, self.labels = [Block()], {}
        for line in listing.lines:
            self._add(line)

    def _add(self, line: Line) -> None:
        block, (opcode, _, rest) = self.blocks[-1], line.text.partition(" ")
        if opcode.endswith(":"):
            self.labels[opcode[:-1]] = len(self.blocks)
            self.blocks.append(Block())
        elif opcode in ("s_branch", "s_barrier", "s_endpgm", *_CONDITIONS):
            block.ending, block.label, block.condition = opcode, rest.strip(), _CONDITIONS.get(opcode)
            self.blocks.append(Block())
        elif not line.text.startswith(_NO_EFFECT):
            try:
                block.steps.append((decode(line.text, self.machine), line))
            except Fault as fault:
                raise located(fault, line) from None


def located(fault: Fault, line: Line) -> Fault:
    return Fault(f"{fault}, at `{line.text}`" + (f" ({line.source})" if line.source else ""))


@functools.lru_cache(maxsize=1 << 17)  # kernels have many lines in common
def decode(text: str, machine: Machine) -> Step:
    instruction, *paired = map(parse_instruction, text.split(" :: "))
    if paired:
        return vector.decode_pair(instruction, paired[0], machine)
    families = {"v": (vector, lanes, matrix), "s": (scalar, transfers)}.get(text.partition("_")[0], (lanes, transfers))
    for family in families:
        if step := family.decode(instruction, machine):
            return step
    raise Fault("unknown opcode")
