"""Takes Triton's launches in place of a GPU, and runs each three times to bring out races and unwritten state."""

import ctypes
import functools
import gc
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from emulator.assembly import Fault
from emulator.dispatch import Dispatch, Schedule
from emulator.memory import Array, GlobalMemory, Region
from emulator.program import Program
from tilewright._tools.offline import Launch

# The fills are NaN in every format, then a large finite number, which a maximum would not ignore, then zero.
SCHEDULES = (Schedule("in step", 0xFF), Schedule("even first", 0x7A), Schedule("odd first", 0x00))

_ARGUMENTS_ADDRESS = 4096  # where no tensor can be
_SCRATCH = [("global scratch", "u64", 0), ("profile scratch", "u64", 0)]  # Triton appends these, and passes null
_FORMATS = {"fp16": "e", "fp32": "f", "fp64": "d", "i1": "?", "u1": "?"}
_FORMATS |= {f"{sign}{8 << i}": code[i] for sign, code in (("i", "bhiq"), ("u", "BHIQ")) for i in range(4)}

_program = functools.lru_cache(maxsize=64)(Program)


def run(launch: Launch, edit: Callable[[str], str] = str) -> None:
    """Runs a launch on its CPU tensors, or raises `Fault`. `edit` may change the assembly first."""
    try:
        _run(launch, _program(edit(launch.kernel.asm["amdgcn"])))
    except Fault as fault:
        raise Fault(f"{launch.kernel.name}: {fault}") from None


def _run(launch: Launch, program: Program) -> None:
    kernel = launch.kernel
    passed = list(_flatten("", kernel.src.signature, launch.arguments))
    tensors = [(name, value) for name, _, value in passed if isinstance(value, Tensor)]
    if "tt.int_to_ptr" in kernel.asm["ttir"]:
        tensors += _listed_tensors([tensor for _, tensor in tensors])
    regions = _regions(tensors)
    arguments = Region(
        "the arguments", _ARGUMENTS_ADDRESS, _pack(program, [*passed, *_SCRATCH], _hidden(launch, program))
    )
    memory = GlobalMemory([*regions, arguments])
    dispatch = Dispatch(program, launch.grid, kernel.metadata.num_warps, kernel.metadata.shared, arguments, memory)

    def result(schedule: Schedule) -> dict[Region, Array]:
        for region in regions:
            if region.before is not None:
                region.data[:] = region.before
        dispatch.run(schedule)
        return {region: _comparable(region, dtype) for region, dtype in regions.items() if region.before is not None}

    first = result(SCHEDULES[0])
    for schedule in SCHEDULES[1:]:
        if changed := _differing(first, result(schedule)):
            if _differing(first, result(schedule._replace(fill=SCHEDULES[0].fill))):
                raise Fault(f"{changed} depends on the order of the waves: a barrier is missing, or two stores race")
            raise Fault(f"an unwritten register, LDS word or scratch word reaches {changed}")


def _flatten(name: str, types: Any, values: Any) -> Iterator[tuple[str, str, Any]]:
    """The name, type and value of each argument that is not compiled in."""
    if isinstance(types, str):
        if types != "constexpr":
            yield name, types, values
        return
    named = types.items() if isinstance(types, dict) else ((f"{name}[{i}]", kind) for i, kind in enumerate(types))
    for (inner, kind), value in zip(named, values, strict=True):
        yield from _flatten(inner, kind, value)


def _hidden(launch: Launch, program: Program) -> dict[str, int]:
    """What the runtime adds to the arguments. The others, such as remainders and offsets, are 0."""
    sizes = (launch.kernel.metadata.num_warps * program.machine.lanes, 1, 1)
    values = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": launch.kernel.metadata.shared}
    for axis, count, size in zip("xyz", launch.grid, sizes, strict=True):
        values |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": size}
    return values


def _pack(program: Program, passed: list[tuple[str, str, Any]], hidden: dict[str, int]) -> Array:
    data = np.zeros(program.descriptor["kernarg_size"] + 64 & ~3, np.uint8)  # scalar loads may read past the end
    for offset, size, kind in program.arguments:
        data[offset : offset + size] = list(hidden.get(kind, 0).to_bytes(size, "little"))
    explicit = [argument for argument in program.arguments if not argument.kind.startswith("hidden_")]
    if len(explicit) != len(passed):
        raise Fault(f"the binary takes {len(explicit)} arguments, and the launch has {len(passed)}")
    for (name, kind, value), (offset, size, _) in zip(passed, explicit, strict=True):
        if kind.startswith("*"):
            kind, value = "u64", value.data_ptr()
        elif kind == "fp32":
            value = ctypes.c_float(value).value  # struct refuses what would round to infinity
        if kind not in _FORMATS or struct.calcsize(_FORMATS[kind]) != size:
            raise Fault(f"argument {name} of type {kind} and {size} bytes is not modelled")
        struct.pack_into(_FORMATS[kind], data, offset, value)
    return data


def _listed_tensors(tensors: list[Tensor]) -> list[tuple[str, Tensor]]:
    """For a kernel that reads pointers from a table: the live tensors whose addresses are in it."""
    addresses = {entry for table in tensors if table.dtype is torch.int64 for entry in table.flatten().tolist()}
    live = (value for value in gc.get_objects() if type(value) in (Tensor, torch.nn.Parameter))
    return [("a listed tensor", tensor) for tensor in live if tensor.is_cpu and tensor.data_ptr() in addresses]


def _regions(tensors: list[tuple[str, Tensor]]) -> dict[Region, torch.dtype]:
    """One for each storage, at the address that it has on the host."""
    found = {}
    for name, tensor in reversed(tensors):
        storage = tensor.untyped_storage()
        if storage.nbytes():
            data = np.frombuffer((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()), np.uint8)
            found[storage.data_ptr()] = Region(name, storage.data_ptr(), data), tensor.dtype
    return dict(found.values())


def _comparable(region: Region, dtype: torch.dtype) -> Array:
    """A copy of the bytes with every NaN alike, since NumPy's choice between two NaNs varies with an array's shape."""
    if region.summed_in_any_order:
        return region.data[:0]
    data = region.data.copy()
    if dtype.is_floating_point and dtype.itemsize > 1 and not len(data) % dtype.itemsize:
        values = torch.from_numpy(data).view(dtype)
        values.masked_fill_(values.isnan(), torch.nan)
    return data


def _differing(first: dict[Region, Array], second: dict[Region, Array]) -> str:
    regions = first.keys() | second.keys()
    return ", ".join(sorted(r.name for r in regions if not np.array_equal(first.get(r, ()), second.get(r, ()))))
