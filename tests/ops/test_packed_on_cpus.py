"""Decoding packed weights, and multiplying by them, on each instruction set of the CPU."""

import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from places import EVERYWHERE

from tilewright._kernels.formats import FORMATS, cpu_decode
from tilewright._kernels.product import Epilogue, plan, product
from tilewright._ops.quantize import reference
from tilewright._ops.quantize.tensor import QuantizedTensor, operand_of
from tilewright._runtime import cpu
from tilewright._testing.suite import FLOATS

on_cpus = pytest.mark.parametrize("where", [place for place in EVERYWHERE if place.backend == "cpu"], ids=str)
SIZES = st.one_of(st.integers(1, 70), st.integers(500, 1100), st.sampled_from([64, 256, 2048 + 128]))
GROUP_SIZES = (-1, 1, 7, 8, 24, 32, 64, 96, 128, 384)


def any_bytes(format, shape, group_size=32, *, zero_points=False, row_scales=False, dtype=torch.float16, finite=True):
    """A tensor of random codes, which no quantizer need ever write."""
    spec = FORMATS[format]
    data = torch.randint(256, spec.data_shape(shape), dtype=torch.uint8)
    if finite and spec.element.bits == 8:
        data[~data.view(spec.dtype).float().isfinite()] = 0
    scale = (torch.rand(shape[:-1] if row_scales else ()) + 0.5) / spec.element.largest
    if spec.block:
        middle = 56 if spec.block_dtype is torch.float8_e4m3fn else 127
        codes = torch.randint(*((middle - 3, middle + 3) if finite else (0, 256)), spec.block_shape(shape))
        return QuantizedTensor(data.view(spec.dtype), scale, codes.byte().view(spec.block_dtype), format, shape)
    if group_size is None:
        return QuantizedTensor(data.view(spec.dtype), scale, None, format, shape)
    blocks = *shape[:-1], 1 if group_size < 0 else -(-shape[-1] // group_size)
    points = None
    if zero_points and spec.element.kind == "integer":
        points = torch.randint(*((0, 17) if spec.element.bits == 4 else (-128, 128)), blocks, dtype=torch.int8)
    return QuantizedTensor(
        data.view(spec.dtype), scale, torch.randn(blocks).to(dtype), format, shape, group_size, points
    )


LAYOUTS = st.fixed_dictionaries(
    {
        "group_size": st.sampled_from([None, *GROUP_SIZES]),
        "zero_points": st.booleans(),
        "row_scales": st.booleans(),
        "dtype": st.sampled_from(FLOATS),
    }
).filter(lambda layout: layout["group_size"] or not layout["zero_points"])


@on_cpus
@given(st.sampled_from(list(FORMATS)), st.integers(1, 5), SIZES, LAYOUTS, st.sampled_from(FLOATS))
def test_decoding_has_the_bits_of_the_reference(where, format, rows, width, layout, dtype):
    q = any_bytes(format, (2, rows, width), finite=False, **layout)
    values, expected = torch.empty(q.shape, dtype=dtype), reference.dequantize(q, dtype)
    with where.entered():
        cpu_decode.dequantize(operand_of(q), values)
    torch.testing.assert_close(values, expected, rtol=0, atol=0, equal_nan=True)
    assert (values.signbit() == expected.signbit())[~expected.isnan()].all()


@on_cpus
@given(
    st.sampled_from([1, 2, 3, 4, 7, 9, 40]),
    SIZES,
    SIZES,
    st.booleans(),
    st.sampled_from(list(FORMATS)),
    LAYOUTS,
    st.sampled_from(FLOATS),
)
def test_a_packed_operand_of_any_shape(where, rows, columns, size_k, transposed, format, layout, dtype):
    q = any_bytes(format, (columns, size_k) if transposed else (size_k, columns), **layout)
    b, values = operand_of(q), reference.dequantize(q)
    b, values = (b.T, values.T) if transposed else (b, values)
    a, bias, before = torch.randn(rows, size_k).to(dtype), torch.randn(columns), torch.randn(rows, columns)
    with where.entered():
        product("test", a, b, out := before.clone(), Epilogue(bias, accumulate=True))
        kernel = plan(a, b, out).kernel
    exact = a.double() @ values.to(dtype if kernel.endswith("panels") else torch.float32).double() + bias + before
    rounds_the_table = (format, dtype, kernel) == ("nf4", torch.bfloat16, "packed dot")
    assert (out - exact).abs().max() <= (2**-7 if rounds_the_table else 1e-5) * exact.abs().max()


def whole_steps(rows, size_k, group, dtype):
    """Activations that rounding to int8 in such groups leaves as they are, with scales that differ."""
    steps = torch.randint(-127, 128, (rows, -(-size_k // group), group))
    steps[..., 0] = 127
    return (steps * 2.0 ** torch.randint(-9, -4, (*steps.shape[:2], 1))).flatten(1)[:, :size_k].to(dtype)


def int8_group(a, b):
    """How many activations share a scale; skips the test where they are not rounded."""
    if cpu.active_isa() == "portable":
        pytest.skip("no integer dot products")
    chosen = plan(a, b, torch.empty(len(a), len(b.data)))
    assert chosen.kernel == ("int8 dot" if len(a) <= 4 else "int8 panels")
    return int(re.search(r"groups of (\d+)", chosen.reason)[1])


@on_cpus
@given(
    st.sampled_from([1, 2, 3, 4, 5, 16, 41]),
    SIZES,
    st.one_of(SIZES, st.just(8192 + 48)),
    st.sampled_from(["int4", "int8", "mxfp4", "nvfp4"]),
    LAYOUTS,
    st.sampled_from([-1, 16, 32, 48, 64, 128, 384]),
    st.sampled_from(FLOATS),
)
def test_integer_dot_products_are_exact(where, rows, columns, size_k, format, layout, group_size, dtype):
    q = any_bytes(
        format, (columns if size_k < 2048 else columns % 70 + 1, size_k), **layout | {"group_size": group_size}
    )
    b, (columns, _) = operand_of(q, True).T, q.shape
    bias, before = torch.randn(columns), torch.randn(rows, columns)
    with where.entered():
        a = whole_steps(rows, size_k, int8_group(torch.empty(rows, size_k), b), dtype)
        product("test", a, b, out := before.clone(), Epilogue(bias, accumulate=True))
    exact = a.double() @ reference.dequantize(q).double().T + bias + before
    assert (out - exact).abs().max() <= 1e-5 * exact.abs().max()


@on_cpus
@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(("format", "byte"), [("int4", 0xFF), ("int8", 0x7F), ("int8", 0x80), ("mxfp4", 0x77)])
def test_the_largest_products_do_not_saturate(where, rows, format, byte):
    q = any_bytes(format, (40, 512), 256)
    q.data.view(torch.uint8).fill_(byte)
    a, b = torch.tensor([[-127.0], [127.0]]).repeat(5, 512)[:rows], operand_of(q, True).T
    with where.entered():
        int8_group(a, b)
        product("test", a, b, out := torch.empty(rows, 40))
    exact = a.double() @ reference.dequantize(q).double().T
    assert (out - exact).abs().max() <= 1e-5 * exact.abs().max()


@on_cpus
@pytest.mark.parametrize("rows", [4, 600])
def test_each_group_of_activations_is_rounded_to_the_nearest_of_its_own_steps(where, rows):
    identity = QuantizedTensor(torch.eye(96, dtype=torch.int8), torch.ones(()), torch.ones(96, 3), "int8", (96, 96), 32)
    a, b = torch.randn(rows, 96) * 10.0 ** torch.randint(-20, 20, (rows, 1)), operand_of(identity, True).T
    a[:, :32] *= 1000
    a[0], a[1, 40], a[2, 95] = 0, torch.nan, -torch.inf
    with where.entered():
        assert int8_group(a, b) == 32
        product("test", a, b, out := torch.empty(rows, 96))
    assert not out[0].any() and not out[1:3].isfinite().any()
    steps = F.max_pool1d(a.abs(), 32).repeat_interleave(32, 1) / 127
    assert 0.4 < ((out - a) / steps)[3:].abs().max() < 0.51


@on_cpus
@pytest.mark.parametrize(
    ("format", "group_size", "transposed", "reason"),
    [("nf4", 64, True, "not small integers"), ("int4", 24, True, "multiple of 16"), ("int4", 32, False, "a forward")],
)
def test_the_plan_says_why_activations_are_not_rounded(where, format, group_size, transposed, reason):
    q = any_bytes(format, (96, 96), group_size)
    a, b, out = torch.randn(20, 96), operand_of(q, True)._replace(transposed=transposed), torch.empty(20, 96)
    with where.entered():
        assert ("portable" if cpu.active_isa() == "portable" else reason) in plan(a, b, out).reason
        product("test", a, b, out)
    values = reference.dequantize(q)
    torch.testing.assert_close(out, a @ (values.T if transposed else values), rtol=1e-5, atol=1e-4)


@on_cpus
@given(
    st.sampled_from([1, 2, 4, 5, 16, 17, 40, 250]),
    SIZES,
    st.one_of(SIZES, st.sampled_from([32, 96, 16384 + 32])),
    st.sampled_from(FLOATS),
)
def test_dense_columns_are_read_only_up_to_their_ends(where, rows, columns, size_k, dtype):
    columns = columns if size_k * rows < 2**15 else columns % 70 + 1
    a, weight = torch.randn(rows, size_k).to(dtype), torch.randn(columns, size_k + 6).to(dtype)
    weight[:, size_k:] = torch.nan
    b, bias, before = weight[:, :size_k].T, torch.randn(columns), torch.randn(rows, columns)
    with where.entered():
        product("test", a, b, out := before.clone(), Epilogue(bias, accumulate=True))
    exact = a.double() @ b.double() + bias + before
    assert (out - exact).abs().max() <= 1e-5 * exact.abs().max()


@on_cpus
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("size_k", [72, 16384 + 136])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("format", ["int4", "int8", "fp8_e4m3"])
def test_one_row_is_not_spoilt_by_the_next_columns_scales(where, format, dtype, size_k, int8):
    q = any_bytes(format, (9, size_k), 32, dtype=dtype)
    q.block_scales[5] = torch.nan
    a, out = whole_steps(1, size_k, 32, torch.bfloat16), torch.empty(1, 9)
    with where.entered():
        product("test", a, operand_of(q, int8).T, out)
    exact = a.double() @ reference.dequantize(q).double().T
    assert out.isnan().tolist() == [[column == 5 for column in range(9)]]
    assert (out - exact).nan_to_num().abs().max() <= 1e-5 * exact.nan_to_num().abs().max()
