"""The formats' bits, against ml_dtypes, torchao and the reference."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from places import EVERYWHERE

import tilewright as tw
from tilewright._kernels.formats import FORMATS, NAMES
from tilewright._ops.quantize import reference
from tilewright._testing.comparison import same_bits

ELEMENTS = {
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "fp8_e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "fp8_e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "fp6_e2m3": ml_dtypes.float6_e2m3fn,
    "fp6_e3m2": ml_dtypes.float6_e3m2fn,
    "fp4_e2m1": ml_dtypes.float4_e2m1fn,
}
# The others always have groups: see test_quantize_groups.py.
UNGROUPED = [name for name in NAMES if not FORMATS[name].default_group_size]
MX_ELEMENTS = {"mxfp8": "fp8_e4m3", "mxfp6": "fp6_e3m2", "mxfp4": "fp4_e2m1"}


def raw(tensor):
    return tensor.view(torch.uint8).cpu().numpy()


def codes_of(q, element):
    """Reads the little-endian bit stream with NumPy."""
    bits = ml_dtypes.finfo(element).bits
    stream = np.unpackbits(raw(q.data), axis=-1, bitorder="little")
    return np.packbits(stream.reshape(*stream.shape[:-1], -1, bits), axis=-1, bitorder="little")[..., 0]


def saturated(values, element):
    largest = float(ml_dtypes.finfo(element).max)
    return np.clip(values, -largest, largest).astype(element)


def assert_same_values(result, expected):
    """The same bits, but for which NaN it is."""
    result, expected = result.cpu(), expected.cpu()
    assert torch.equal(result.isnan(), expected.isnan())
    assert same_bits(result.masked_fill(result.isnan(), 0), expected.masked_fill(expected.isnan(), 0))


def assert_as_reference(place, x, format, scale=None):
    expected = reference.quantize(x, format, scale=scale)
    q = tw.quantize(x.to(place.device), format, scale=scale)
    assert (q.format, q.shape) == (format, x.shape)
    assert same_bits(q.data.cpu(), expected.data)
    assert_same_values(q.scale, expected.scale)
    assert q.block_scales is expected.block_scales or same_bits(q.block_scales.cpu(), expected.block_scales)
    assert_same_values(tw.dequantize(q, x.dtype), reference.dequantize(expected, x.dtype))
    rounded = tw.fake_quantize(x.to(place.device), format, scale=scale)
    assert_same_values(rounded, reference.fake_quantize(x, format, scale=scale))


def spread_out(*shape, binades=12):
    """Values whose size changes from one run of 16 to the next."""
    sizes = torch.randint(-binades, binades, (*shape[:-1], -(-shape[-1] // 16))).float().exp2()
    return torch.randn(shape) * sizes.repeat_interleave(16, -1)[..., : shape[-1]]


@pytest.mark.parametrize("format", ELEMENTS)
def test_every_16_bit_value_rounds_as_in_ml_dtypes(place, format):
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    x = torch.cat([patterns.view(dtype).float() for dtype in (torch.float16, torch.bfloat16)]).nan_to_num(
        0.0, math.inf, -math.inf
    )
    expected = saturated(x.numpy(), ELEMENTS[format])
    q = tw.quantize(x.to(place.device), format, scale=1.0)
    np.testing.assert_array_equal(codes_of(q, ELEMENTS[format]), expected.view(np.uint8))
    if place.name != "interpreter":  # which takes its time, and meets these kernels in the tests below
        values = torch.from_numpy(expected.astype(np.float32))
        assert same_bits(tw.fake_quantize(x.to(place.device), format, scale=1.0).cpu(), values)


@pytest.mark.parametrize("format", ELEMENTS)
def test_neighbours_of_ties_round_as_in_ml_dtypes(place, format):
    element = ELEMENTS[format]
    grid = np.arange(2 ** ml_dtypes.finfo(element).bits, dtype=np.uint8).view(element).astype(np.float32)
    grid = np.unique(grid[np.isfinite(grid)])
    scale = np.float32(0.3)
    ties = (grid[1:] + grid[:-1]) / 2 * scale
    x = np.resize(np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)]), 768)
    expected = saturated(x / scale, element)
    on_device = torch.from_numpy(x).to(place.device)
    np.testing.assert_array_equal(codes_of(tw.quantize(on_device, format, scale=0.3), element), expected.view(np.uint8))
    assert_same_values(tw.fake_quantize(on_device, format, scale=0.3), torch.tensor(expected.astype("f4") * scale))


@pytest.mark.parametrize("format", ELEMENTS)
def test_every_code_reads_as_in_ml_dtypes(place, format):
    q = tw.quantize(torch.zeros(1024, device=place.device), format, scale=1.0)
    q.data.view(torch.uint8).copy_(torch.arange(q.data.numel()) % 256)
    expected = codes_of(q, ELEMENTS[format]).view(ELEMENTS[format]).astype(np.float32)
    assert_same_values(tw.dequantize(q), torch.from_numpy(expected))


@pytest.mark.parametrize("format", MX_ELEMENTS)
def test_mx_follows_the_ocp_rule(place, format):
    element = ELEMENTS[MX_ELEMENTS[format]]
    x = torch.randn(270, 32) * torch.arange(-146.0, 124.0, dtype=torch.float64).exp2().float()[:, None]
    exact = x.double().numpy()
    shared = np.floor(np.log2(np.abs(exact).max(-1, keepdims=True))) - (ml_dtypes.finfo(element).maxexp - 1)
    shared = np.clip(shared, -127, 127)
    expected = saturated(exact / 2**shared, element)
    q = tw.quantize(x.to(place.device), format)
    np.testing.assert_array_equal(raw(q.block_scales), shared + 127)
    np.testing.assert_array_equal(codes_of(q, element), expected.view(np.uint8))
    assert_same_values(tw.dequantize(q), torch.from_numpy(expected.astype(np.float64) * 2**shared).float())


@pytest.mark.parametrize("scale", [None, 1.0])
def test_nvfp4_is_torchaos(place, scale):
    theirs = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = spread_out(32, 256).bfloat16()
    tensor_scale = None if scale else theirs.per_tensor_amax_to_scale(x.abs().max())
    blocks, data = theirs.nvfp4_quantize(x, 16, tensor_scale)
    q = tw.quantize(x.to(place.device), "nvfp4", scale=scale)
    assert same_bits(q.data.cpu(), data)
    assert same_bits(q.block_scales.cpu(), blocks)
    assert q.scale.item() == (scale or tensor_scale.item())


@pytest.mark.parametrize(
    ("format", "element"), [("mxfp8", torch.float8_e4m3fn), ("mxfp6", "fp6_e3m2"), ("mxfp4", torch.float4_e2m1fn_x2)]
)
def test_mx_is_torchaos(place, format, element):
    theirs = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = spread_out(16, 256)
    blocks, data = theirs.to_mx(x, element, 32)
    q = tw.quantize(x.to(place.device), format)
    assert same_bits(q.block_scales.cpu(), blocks)
    ours = codes_of(q, ml_dtypes.float6_e3m2fn) if format == "mxfp6" else raw(q.data)  # torchao leaves 6 bits unpacked
    np.testing.assert_array_equal(ours, raw(data))
    assert same_bits(tw.dequantize(q).cpu(), theirs.to_dtype(data, blocks, element, 32, torch.float32))


@pytest.mark.parametrize("format", UNGROUPED)
def test_awkward_values_give_the_references_bits(place, format):
    x = spread_out(8, 64)
    x[0, :32], x[1, :32], x[2, :32] = 0.0, math.inf, 1e-41
    x[3, :4] = torch.tensor([-0.0, -math.inf, -1e-30, 1e-45])
    for values in (x, x * 1e-42, x * 2.0**114, torch.zeros_like(x)):
        assert_as_reference(place, values, format)
    x[4, 3], x[5, 40] = math.nan, -math.nan
    assert_as_reference(place, x, format)
    assert_as_reference(place, x, format, 1.0)


@pytest.mark.parametrize("where", EVERYWHERE, ids=str)
@settings(max_examples=30)
@given(data=st.data())
def test_any_shape_gives_the_references_bits(where, data):
    format = data.draw(st.sampled_from(UNGROUPED))
    dtype = data.draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
    width = data.draw(st.one_of(st.integers(0, 70), st.sampled_from([256, 1023, 1024, 1025, 2090])))
    x = spread_out(*data.draw(st.lists(st.integers(1, 3), max_size=2)), width + 1, binades=5).to(dtype)[..., 1:]
    with where.entered():
        assert_as_reference(where, x.contiguous() if data.draw(st.booleans()) else x, format, data.draw(SCALES))


SCALES = st.sampled_from([None, None, 1.0, 0.037])


@pytest.mark.parametrize("format", NAMES)
def test_nan_is_never_lost(native, format):
    x = torch.ones(2, 64, device=native.device)
    x[1, 35] = math.nan
    spoiled = torch.zeros_like(x, dtype=torch.bool)
    if FORMATS[format].element.nan_code:
        spoiled[1, 35] = True
    elif FORMATS[format].default_group_size:
        spoiled[1] = True
    elif block := FORMATS[format].block:
        spoiled[1, 32 : 32 + block] = True
    else:
        spoiled[:] = True
    assert torch.equal(tw.dequantize(tw.quantize(x, format)).isnan(), spoiled)
    torch.testing.assert_close(tw.fake_quantize(x, format), x, equal_nan=True)


def test_float8_saturates(place):
    q = tw.quantize(torch.tensor([464.0, 465.0, 1000.0, -math.inf], device=place.device), "fp8_e4m3", scale=1.0)
    assert q.data.float().tolist() == [448.0, 448.0, 448.0, -448.0]


def test_padding_is_zero_in_a_reused_buffer(place):
    x = torch.full((3, 5), -28.0, device=place.device)
    torch.full((3, 6), 255, dtype=torch.uint8, device=place.device)  # freed at once, for the result to take
    assert tw.quantize(x, "fp6_e3m2").data.tolist() == [[255, 255, 255, 63, 0, 0]] * 3


def test_a_scalar_is_a_row_of_one(place):
    x = torch.tensor(-2.6, device=place.device)
    q = tw.quantize(x, "fp4_e2m1", scale=1.0)
    assert (q.shape, q.data.tolist()) == ((), [0b1101])
    assert tw.dequantize(q).tolist() == tw.fake_quantize(x, "fp4_e2m1", scale=1.0).tolist() == -3.0


def test_subnormal_bfloat16_results_survive(place):
    x = torch.arange(64, dtype=torch.int16).view(torch.bfloat16)
    assert_as_reference(place, x, "mxfp8")
    assert tw.fake_quantize(x.to(place.device), "mxfp8").view(torch.int16)[4] == 4


def test_threads_share_the_search_for_amax(two_threads):
    x = torch.randn(300, 1000).half()
    x[299, 999], x[0, 0] = -896.0, math.inf
    assert tw.quantize(x, "fp8_e4m3").scale.item() == 2.0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_gradient_passes_straight_through(native, dtype):
    x = torch.tensor([0.1, 1e9, math.inf, math.nan], dtype=dtype, device=native.device, requires_grad=True)
    incoming = torch.tensor([1.0, 2.0, 3.0, 4.0], dtype=dtype, device=native.device)
    tw.fake_quantize(x, "fp4_e2m1", scale=1.0).backward(incoming)
    assert torch.equal(x.grad, incoming)


def test_function_transforms_see_a_straight_line():
    x = torch.randn(5)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        assert torch.equal(jacobian(lambda x: tw.fake_quantize(x, "fp8_e4m3"))(x), torch.eye(5))


@pytest.mark.parametrize("function", [tw.quantize, tw.fake_quantize])
@pytest.mark.parametrize(
    ("format", "scale", "error", "message"),
    [
        ("int3", None, ValueError, "format must be one of .*nvfp4.*got 'int3'"),
        ("nvfp4", 0.0, ValueError, "scale must be between"),
        ("nvfp4", -1, ValueError, "scale must be between"),
        ("nvfp4", math.nan, ValueError, "scale must be between"),
        ("nvfp4", 1e39, ValueError, "scale must be finite"),
        ("nvfp4", "auto", TypeError, "scale must be a number"),
        ("nvfp4", torch.ones(2), ValueError, "scale must have one element"),
        ("nvfp4", torch.tensor(0.0), ValueError, "scale must be between"),
        ("nvfp4", torch.ones((), device="meta"), ValueError, "scale must be on cpu"),
    ],
)
def test_bad_arguments_are_named(function, format, scale, error, message):
    with pytest.raises(error, match=f"^{function.__name__}: {message}"):
        function(torch.ones(4, 16), format, scale=scale)


@pytest.mark.gpu
def test_a_bad_scale_on_the_gpu_gives_nan_or_raises(monkeypatch):
    x, scale = torch.ones(4, 16, device="cuda"), torch.tensor(-1.0, device="cuda")
    assert tw.dequantize(tw.quantize(x, "fp4_e2m1", scale=scale)).isnan().all()
    monkeypatch.setenv("TILEWRIGHT_DEBUG", "1")
    with pytest.raises(ValueError, match="scale must be between"):
        tw.quantize(x, "fp4_e2m1", scale=scale)


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("format", ["nvfp4", "int4"])
def test_the_last_rows_past_2_to_the_31(format):
    x = torch.zeros(2**19 + 2, 4096, dtype=torch.bfloat16, device="cuda")
    x[-2:].normal_()
    q, expected = tw.quantize(x, format), reference.quantize(x[-2:].cpu(), format)
    del x
    assert same_bits(q.data[-2:].cpu(), expected.data)
    assert same_bits(tw.dequantize(q, torch.bfloat16)[-2:].cpu(), reference.dequantize(expected, torch.bfloat16))
