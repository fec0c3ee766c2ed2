"""`tilewright` with one more op, whose cases launch kernels that no target should accept."""

import sys
import types

import triton
import triton.language as tl

from tilewright._kernels.gpu.launch import launcher
from tilewright._testing.suite import FLOAT16, FLOAT32, Case, Suite, call
from tilewright._tools import catalog, cli


@triton.jit
def product(x, out, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    rows, depth = tl.arange(0, ROWS), tl.arange(0, DEPTH)
    tile = tl.load(x + rows[:, None] * DEPTH + depth[None, :])
    other = tl.load(x + depth[:, None] * ROWS + rows[None, :])
    tl.store(out + rows[:, None] * ROWS + rows[None, :], tl.dot(tile, other))


@triton.jit
def hoard(x, out, ROWS: tl.constexpr):
    values = tl.load(x + tl.arange(0, ROWS))
    tl.store(out + tl.arange(0, ROWS), values - tl.sum(values))


def planted(x, kernel, grid=(1,), **constants):
    launcher(kernel, **constants)(grid, x, x.float())


def case(name, kernel, dtypes=FLOAT32, **options):
    return Case(name, lambda make: call(make.randn(16), kernel, **options), dtypes)


CASES = [
    case("fitting product", product, FLOAT16, ROWS=64, DEPTH=32),
    case("oversized tile", product, FLOAT16, ROWS=64, DEPTH=1024, num_warps=16),
    case("wave32 warps", hoard, ROWS=64, num_warps=32),
    case("tall grid", hoard, ROWS=64, grid=(1, 65536)),
    case("hoarder", hoard, ROWS=16384, num_warps=1),
    case("no power of 2", hoard, ROWS=48),
]

if __name__ == "__main__":
    subject = catalog.Subject("planted", planted, planted, Suite(CASES), "tilewright._ops.rms_norm")
    allowed = {("gfx1151", "__main__.hoard"): (1 << 16, "a planted reason")}
    catalog.subjects = lambda: {"planted": subject}
    catalog.case_modules = lambda: [types.SimpleNamespace(__package__="planted", ALLOWED_SPILLS=allowed)]
    sys.exit(cli.main())
