"""Plants one fault at a time in a kernel or its assembly, and prints what the emulator says of each, as JSON."""

import functools
import json
import re
from unittest import mock

import torch
import triton
import triton.language as tl

from emulator import device, dispatch, ops
from emulator.__main__ import coverage_gaps
from tilewright._kernels.gpu.launch import launcher
from tilewright._runtime.registry import Op
from tilewright._runtime.targets import target_of
from tilewright._testing.suite import Case, Suite, call
from tilewright._tools import catalog

COPY = Op("planted_copy", "tilewright._ops", reference=lambda x, **options: x + 1)


@triton.jit(do_not_specialize=["back", "stored"])
def add_one(x, out, back, stored):
    index = tl.arange(0, 128)
    tl.store(out + index, tl.load(x + index - back, index < 100, 0.0) + 1.0, index < stored)


@triton.jit
def add_one_by_lane(x, out, LANES: tl.constexpr):
    """Finds each lane's number as code for 32 lanes may: from the lower half of the mask alone."""
    index = tl.arange(0, LANES)
    lane = tl.inline_asm_elementwise("v_mbcnt_lo_u32_b32 $0, -1, 0", "=v,v", [index], tl.int32, True, 1)
    tl.store(out + index, tl.load(x + lane) + 1.0)


@COPY.public
def copy(x, back=0, stored=100, by_lane=False):
    COPY.choose(x)
    out = torch.empty_like(x)
    launcher(add_one)((1,), x, out, back, stored)
    if by_lane:
        launcher(add_one_by_lane, LANES=target_of(x).wave_size, num_warps=1)((1,), x, out)
    return out


def say(subject, case, target, pattern="", replacement=""):
    def edit(assembly):
        return re.sub(pattern, replacement, assembly) if pattern else assembly

    with mock.patch.object(device, "run", functools.partial(device.run, edit=edit)):
        return "; ".join(ops.check(subject, case, torch.float32, target, set()).failures)


def on(target):
    wide_row = Case("", lambda make: call(make.randn(2, 2048, grad=False)))
    norm = functools.partial(say, catalog.subjects()["rms_norm"], wide_row, target)

    def copying(*edit, **options):
        case = Case("", lambda make: call(make.randn(100, grad=False), **options))
        return say(catalog.Subject("copy", copy, COPY.reference, Suite([case]), __name__), case, target, *edit)

    return {
        "rms_norm": norm(),
        "barriers removed": norm("s_barrier", "s_nop 0"),
        "wrong lane shift": norm("row_shr:4", "row_shr:3"),
        "LDS offset too large": norm(r"(ds_(read|load)_b32 v\d+, v\d+).*", r"\1 offset:32768"),
        "LDS stores removed": norm(r"ds_(write|store).*", "s_nop 0"),
        "copy": copying(),
        "unwritten register": copying(r"(add_f32.*)1\.0", r"\1s99"),
        "unknown opcode": copying("add_f32", "invented_f32"),
        "endless loop": copying("s_endpgm", ".LBB9_9:\n s_branch .LBB9_9"),
        "store one past the end": copying(stored=101),
        "load one before the start": copying(back=1),
        "last element not stored": copying(stored=99),
        "wave32 assumption": copying(by_lane=True),
    }


if __name__ == "__main__":
    dispatch._MOST_BLOCKS = 1000
    reports = {
        ("norm", "gfx1151"): ops.Report([], {"gpu.narrow", "gpu.wide"}, {"gpu.narrow", "gpu.wide"}),
        ("norm", "gfx942"): ops.Report([], set(), {"gpu.narrow", "gpu.wide"}),
        ("other", "gfx942"): ops.Report([], {"gpu.narrow"}, {"gpu.narrow"}),
    }
    print(json.dumps({"gfx1151": on("gfx1151"), "gfx942": on("gfx942"), "gaps": coverage_gaps(reports)}))
