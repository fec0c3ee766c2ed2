"""Integers, NF4 and float8 in groups, against llama.cpp's rule, bitsandbytes and the reference."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from places import EVERYWHERE
from test_quantize import assert_same_values, spread_out

import tilewright as tw
from tilewright._ops.quantize import reference
from tilewright._testing.comparison import same_bits
from tilewright._testing.suite import FLOATS

SCHEMES = [("int4", True), ("int4", False), ("int8", True), ("int8", False), ("nf4", True), ("fp8_e4m3", True)]


def assert_as_reference(place, x, format, **options):
    expected, q = reference.quantize(x, format, **options), tw.quantize(x.to(place.device), format, **options).cpu()
    assert (q.shape, q.group_size, q.scale.item()) == (x.shape, expected.group_size, 1.0)
    assert_same_values(q.block_scales, expected.block_scales)
    assert q.zero_points is expected.zero_points or same_bits(q.zero_points, expected.zero_points)
    assert same_bits(q.data, expected.data)
    rounded = tw.fake_quantize(x.to(place.device), format, **options)
    assert_same_values(rounded, reference.fake_quantize(x, format, **options))
    if not x.isnan().any():
        assert same_bits(rounded.cpu(), reference.dequantize(q, x.dtype))


def awkward_groups(dtype):
    """Each row of 32 is one. The first three are finite at the edge of the dtype's range."""
    info, x = torch.finfo(dtype), spread_out(16, 32, binades=5).clamp(-9, 9)
    x[0], x[1], x[2] = torch.linspace(-1, 1, 32) * info.max, info.max, x[2].tanh().abs() * -info.max
    x[3], x[4], x[5] = 0.0, -0.0, 0.37
    x[6], x[7], x[8] = x[6].abs() + 50, torch.randn(32) * info.tiny, torch.randn(32) * info.tiny * info.eps * 4
    x[9, :2], x[10, :2] = torch.tensor([10.0, -10.0]), torch.tensor([-10.0, 10.0])
    x[11, 5], x[12] = 6e4, torch.randn(32) * 1e-4
    return x.to(dtype)


def squared_errors(values, x, size=32):
    return (values.cpu().double() - x.double()).square().view(-1, size).sum(1)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("format", "symmetric"), SCHEMES)
def test_awkward_groups_give_the_references_bits(place, format, symmetric, dtype):
    x = awkward_groups(dtype)
    x[13, :2], x[14, 3], x[15] = torch.tensor([math.inf, -math.inf]), math.nan, math.inf
    assert_as_reference(place, x.view(4, 128), format, group_size=32, symmetric=symmetric)


@pytest.mark.parametrize("where", EVERYWHERE, ids=str)
@settings(max_examples=25)
@given(data=st.data())
def test_any_shape_and_group_give_the_references_bits(where, data):
    format, symmetric = data.draw(st.sampled_from([*SCHEMES, ("fp8_e5m2fnuz", True)]))
    width = data.draw(st.one_of(st.integers(0, 70), st.sampled_from([256, 1025, 2090])))
    x = spread_out(*data.draw(st.lists(st.integers(1, 3), max_size=2)), width + 1, binades=5)
    x = x.to(data.draw(st.sampled_from(FLOATS)))[..., 1:]
    sizes = [-1, 1, 7, 32, 128, 300, *[(2, 5), (-1, 16)] * (x.ndim > 1)]
    with where.entered():
        assert_as_reference(where, x, format, group_size=data.draw(st.sampled_from(sizes)), symmetric=symmetric)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("symmetric", [True, False])
def test_int4_is_as_good_as_q4_0_on_every_group(native, dtype, symmetric):
    gguf = pytest.importorskip("gguf")
    x = torch.cat([(torch.randn(4000, 32) * torch.logspace(-7, 3, 4000)[:, None]).to(dtype), awkward_groups(dtype)[3:]])
    kind = gguf.GGMLQuantizationType.Q4_0
    theirs = squared_errors(torch.from_numpy(gguf.dequantize(gguf.quantize(x.float().numpy(), kind), kind)), x)
    ours = squared_errors(
        tw.dequantize(tw.quantize(x.to(native.device), "int4", group_size=32, symmetric=symmetric)), x
    )
    assert (ours <= theirs * (1 + 2e-5)).all()  # the search counts errors in 2⁻²⁰ of a squared step
    assert (ours / theirs)[2000:4000].mean() < (0.94 if symmetric else 0.86)


@pytest.mark.parametrize("dtype", FLOATS)
def test_nf4_is_bitsandbytes(native, dtype):
    theirs = pytest.importorskip("bitsandbytes.functional")
    x = spread_out(48, 256, binades=5).to(native.device, dtype)
    data, state = theirs.quantize_4bit(x, blocksize=64, quant_type="nf4")
    q = tw.quantize(x, "nf4")
    assert same_bits(q.data.flatten(), data.flatten())
    assert same_bits(q.block_scales.flatten(), state.absmax)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("format", "symmetric", "most"),  # error, as a share of the group's largest magnitude
    [*zip(*zip(*SCHEMES, strict=True), (2 / 8, 2 / 8, 0.51 / 127, 0.51 / 127, 0.153, 1 / 16), strict=True)],
)
def test_finite_groups_read_back_finite_and_close(native, format, symmetric, most, dtype):
    x, info = awkward_groups(dtype), torch.finfo(dtype)
    q = tw.quantize(x.to(native.device), format, group_size=32, symmetric=symmetric)
    assert tw.dequantize(q, dtype).isfinite().all()
    errors, largest = (tw.dequantize(q).cpu().double() - x.double()).abs().amax(1), x.double().abs().amax(1)
    smallest_step = 2.0**-24 if dtype is torch.float16 else info.tiny
    allowed = most * largest + smallest_step
    allowed[:3] *= 2  # the level nearest to them may be out of range
    assert (errors <= allowed).all()
    assert errors[3] == errors[4] == 0


def test_a_constant_group_is_exact_in_int4(native):
    x = torch.tensor([[0.37], [-1e20], [3e-30]], device=native.device).expand(3, 50)
    assert all(torch.equal(tw.fake_quantize(x, "int4", symmetric=each), x) for each in (True, False))


def test_zero_points_give_a_positive_group_every_level(native):
    x = torch.arange(16.0, device=native.device)
    q = tw.quantize(x, "int4", symmetric=False)
    assert (q.zero_points.tolist(), q.block_scales.tolist()) == ([0], [1.0])
    assert q.data.tolist() == [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]


@pytest.mark.parametrize(("format", "symmetric"), SCHEMES)
def test_a_nan_spoils_its_group_and_an_infinity_saturates(native, format, symmetric):
    x = torch.linspace(-1, 1, 16, device=native.device).repeat(3)
    x[3], x[20] = math.nan, math.inf
    values = tw.dequantize(tw.quantize(x, format, group_size=16, symmetric=symmetric))
    assert values.isnan().nonzero().flatten().tolist() == ([3] if format == "fp8_e4m3" else list(range(16)))
    assert values[20].item() == pytest.approx(1, abs=0.15)
    assert torch.equal(tw.fake_quantize(x, format, group_size=16, symmetric=symmetric).isnan(), x.isnan())


@pytest.mark.parametrize(("format", "symmetric"), [("fp8_e4m3", True), ("int4", False), ("nf4", True)])
def test_each_block_is_quantized_as_if_alone(native, format, symmetric):
    x = spread_out(2, 7, 13).to(native.device)
    q = tw.quantize(x, format, group_size=(4, 5), symmetric=symmetric)
    assert (q.group_size, q.block_scales.shape) == (5, (2, 7, 3))
    assert tw.fake_quantize(x, format, group_size=(4, 5), symmetric=symmetric).is_contiguous()
    for top, left in ((0, 0), (0, 5), (4, 10)):
        block = 1, slice(top, top + 4), slice(left, left + 5)
        alone = tw.fake_quantize(x[block].flatten(), format, group_size=-1, symmetric=symmetric)
        assert torch.equal(tw.dequantize(q)[block].flatten(), alone)


def test_defaults_and_a_scalar(native):
    x = torch.randn(3, 200, device=native.device).bfloat16()
    found = {
        q.format: (q.group_size, q.block_scales.shape[1], q.block_scales.dtype)
        for q in (tw.quantize(x, format) for format in ("int8", "int4", "nf4"))
    }
    assert found == {"int8": (-1, 1, x.dtype), "int4": (128, 2, x.dtype), "nf4": (64, 4, torch.float32)}
    assert tw.dequantize(tw.quantize(x[0, 0], "int4"), x.dtype) == x[0, 0] == tw.fake_quantize(x[0, 0], "int4")


@pytest.mark.parametrize("group_size", [32, (4, 16)])
def test_groups_compile_whole_and_pass_the_gradient_through(native, group_size):
    def both(x):
        options = {"group_size": group_size, "symmetric": False}
        return tw.fake_quantize(x, "int4", **options) + tw.dequantize(tw.quantize(x, "int4", **options))

    torch.compiler.reset()
    x = torch.randn(6, 70, device=native.device, requires_grad=True)
    compiled = torch.compile(both, fullgraph=True, dynamic=isinstance(group_size, int), backend="aot_eager")(x)
    assert torch.equal(compiled, both(x))
    assert torch.equal(torch.autograd.grad(compiled, x, x)[0], x)


@pytest.mark.parametrize("function", [tw.quantize, tw.fake_quantize])
@pytest.mark.parametrize(
    ("format", "options", "error", "message"),
    [
        ("int4", {"group_size": 0}, ValueError, "group_size must be positive, or -1.*got 0"),
        ("int4", {"group_size": -2}, ValueError, "group_size must be positive"),
        ("int4", {"group_size": 32.0}, TypeError, "group_size must be an integer; got float"),
        ("int4", {"group_size": True}, TypeError, "group_size must be an integer"),
        ("int8", {"group_size": (4, 0)}, ValueError, "group_size must be positive"),
        ("int8", {"group_size": (4, 4, 4)}, ValueError, r"group_size must be one number, or \(rows, columns\)"),
        ("mxfp4", {"group_size": 32}, ValueError, "group_size must be None for mxfp4"),
        ("nf4", {"symmetric": False}, ValueError, "symmetric must be True for nf4"),
        ("int4", {"symmetric": "no"}, TypeError, "symmetric must be True or False"),
        ("int4", {"scale": 1.0}, ValueError, "scale must be None for int4 in groups"),
    ],
)
def test_bad_arguments_are_named(function, format, options, error, message):
    with pytest.raises(error, match=f"^{function.__name__}: {message}"):
        function(torch.ones(4, 16), format, **options)
