"""Decoding packed weights, and multiplying by them, on each instruction set of the CPU."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from places import EVERYWHERE

from tilewright._kernels.formats import FORMATS, cpu_decode
from tilewright._kernels.product import Epilogue, product
from tilewright._ops.quantize import reference
from tilewright._ops.quantize.tensor import QuantizedTensor, operand_of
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
    exact = a.double() @ values.to(dtype).double() + bias + before
    assert (out - exact).abs().max() <= 1e-5 * exact.abs().max()
