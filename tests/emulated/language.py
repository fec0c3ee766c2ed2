"""Runs more of Triton's language than our kernels use, against PyTorch. Prints each check's failure, as JSON.

LLVM chooses the instructions here, so these hold the emulator to LLVM's reading of the manuals as well as to ours.
"""

import functools
import json

import torch
import triton
import triton.language as tl
from torch.testing import assert_close

from emulator import device
from tilewright._runtime.targets import TARGETS
from tilewright._tools import offline

N = tl.constexpr(1024)
assert_equal = functools.partial(assert_close, rtol=0, atol=0, equal_nan=True)


def random_bits(dtype, *shape):
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


@triton.jit
def _store_rows(out, rows):
    for row in tl.static_range(len(rows)):
        tl.store(out + row * N + tl.arange(0, N), rows[row].to(out.dtype.element_ty))


@triton.jit
def _integers(x, out):
    a, b = tl.load(x + tl.arange(0, N)), tl.load(x + N + tl.arange(0, N))
    count, divisor = b & 7, (b >> 3 | 1) * 2
    _store_rows(out, (a + b, a - b, a * b, a // divisor, a % divisor, a << count, a >> count, a & ~b, tl.abs(a)))
    _store_rows(out + 9 * N, (tl.maximum(a, b), tl.minimum(a, b), a < b, tl.where(a >= b, a ^ b, a | b)))


def integers(dtype):
    a, b = x = random_bits(dtype, 2, 1024)
    _integers[1,](x, out := x.new_empty(13, 1024))
    count, divisor = b & 7, (b >> 3 | 1) * 2
    rows = [a + b, a - b, a * b, a.div(divisor, rounding_mode="trunc"), a.fmod(divisor), a << count, a >> count]
    rows += [a & ~b, a.abs(), a.maximum(b), a.minimum(b), a < b, torch.where(a >= b, a ^ b, a | b)]
    assert_equal(out, torch.stack(rows))


@triton.jit
def _floats(x, out):
    a, b = tl.load(x + tl.arange(0, N)), tl.load(x + N + tl.arange(0, N))
    _store_rows(out, (a + b, a - b, a * b, tl.maximum(a, b), tl.minimum(-a, tl.abs(b)), a < b, a != b))
    _store_rows(out + 7 * N, (a.to(tl.float32).to(tl.float16), a.to(tl.float32).to(tl.bfloat16)))


def floats(dtype):
    a, b = x = random_bits(dtype, 2, 1024).nan_to_num(torch.nan, torch.inf, -torch.inf)
    _floats[1,](x, out := x.new_empty(9, 1024))
    rows = [a + b, a - b, a * b, a.fmax(b), (-a).fmin(b.abs()), a < b, a != b, a.float().half(), a.float().bfloat16()]
    assert_equal(out, torch.stack([row.to(dtype) for row in rows]))


@triton.jit
def _divide(x, y, out):
    index = tl.program_id(0) * N + tl.arange(0, N)
    a, b = tl.load(x + index), tl.load(y + index)
    tl.store(out + index, a / b if a.dtype == tl.float64 else tl.div_rn(a, b))


def division(dtype):
    """Random bits reach every scaling rule: subnormal operands, and quotients that overflow or underflow."""
    x, y = random_bits(dtype, 2, 1 << 16)
    x[:100], y[50:150] = 0, 0
    _divide[64,](x, y, out := torch.empty_like(x))
    # Near the ends of float64's range, the emulator's fused multiply-add can be one unit out.
    slack = dtype is torch.float64
    assert_close(out, x / y, rtol=2.3e-16 * slack, atol=5e-324 * slack, equal_nan=True)


@triton.jit
def _functions(x, out):
    a = tl.load(x + tl.arange(0, N))
    _store_rows(out, (tl.exp(a), tl.exp2(a), tl.log(a), tl.sqrt(a), tl.rsqrt(a), tl.erf(a), tl.sin(a), tl.cos(a)))
    _store_rows(out + 8 * N, (tl.floor(a), tl.ceil(a), (a * -1e6).to(tl.int32), (a * 1e12).to(tl.int64)))


def functions(dtype):
    a = torch.rand(1024, dtype=dtype) * 20
    _functions[1,](a, out := a.new_empty(12, 1024))
    rows = [a.exp(), a.exp2(), a.log(), a.sqrt(), a.rsqrt(), a.erf(), a.sin(), a.cos()]
    rows += [a.floor(), a.ceil(), (a * -1e6).int(), (a * 1e12).long()]
    assert_close(out, torch.stack([row.to(dtype) for row in rows]), rtol=4e-6, atol=1e-6)


@triton.jit
def _across_lanes(x, out, totals):
    a = tl.load(x + tl.arange(0, N))
    square = tl.reshape(a, (32, 32))
    spread = tl.sum(square, 0)[None, :] + tl.max(square, 1)[:, None]
    _store_rows(out, (tl.cumsum(a, 0), tl.reshape(tl.trans(square), (N,)), tl.reshape(spread, (N,))))
    _store_rows(out + 3 * N, (tl.flip(a, 0), a * 0 + tl.argmax(a, 0), tl.gather(a, a & N - 1, 0)))
    tl.atomic_add(totals + (a & 7), a)
    tl.atomic_max(totals + 8 + (a & 7), tl.abs(a))  # on gfx942, Triton 3.7.1 compares these as unsigned within a wave


def across_lanes(dtype):
    a = torch.randint(-999, 999, (1024,), dtype=dtype)
    _across_lanes[1,](a, out := a.new_empty(6, 1024), totals := a.new_zeros(2, 8))
    square, bins = a.view(32, 32), a.long() & 7
    spread = square.sum(0)[None, :] + square.amax(1)[:, None]
    rows = [a.cumsum(0), square.T.flatten(), spread.flatten(), a.flip(0), a * 0 + a.argmax(), a[a & 1023]]
    assert_equal(out, torch.stack(rows).to(dtype))
    assert_equal(totals[0], a.new_zeros(8).scatter_add(0, bins, a))
    assert_equal(totals[1], a.new_zeros(8).scatter_reduce(0, bins, a.abs(), "amax"))


@triton.jit
def _product(x, y, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    rows, columns, depth = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :], tl.arange(0, DEPTH)
    a, b = tl.load(x + rows * DEPTH + depth[None, :]), tl.load(y + depth[:, None] * COLUMNS + columns)
    tl.store(out + rows * COLUMNS + columns, tl.dot(a, b))


def product(dtype, rows, columns, depth):
    """Small integers, so that any order of summing is exact."""
    x, y = torch.randint(-9, 9, (rows, depth)), torch.randint(-9, 9, (depth, columns))
    out = torch.empty(rows, columns, dtype=torch.float32 if dtype.is_floating_point else torch.int32)
    _product[1,](x.to(dtype), y.to(dtype), out, rows, columns, depth)
    assert_equal(out.long(), x @ y)


CHECKS = [
    *((integers, dtype) for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)),
    *((floats, dtype) for dtype in (torch.float16, torch.float32, torch.float64)),
    *((division, dtype) for dtype in (torch.float32, torch.float64)),
    (functions, torch.float32),
    (across_lanes, torch.int32),
    (product, torch.bfloat16, 64, 64, 16),
    (product, torch.float16, 4, 64, 64),
    (product, torch.float32, 16, 16, 16),
    (product, torch.int8, 32, 32, 32),
]


def failure(target, check, *arguments):
    torch.manual_seed(0)
    try:
        with offline.compiling_for(TARGETS[target], device.run):
            check(*arguments)
    except (AssertionError, device.Fault) as error:
        return str(error)
    return ""


if __name__ == "__main__":
    runs = [(target, *check) for target in ("gfx1151", "gfx942") for check in CHECKS]
    print(json.dumps({f"{run[0]} {run[1].__name__}{run[2:]}": failure(*run) for run in runs}, indent=1))
