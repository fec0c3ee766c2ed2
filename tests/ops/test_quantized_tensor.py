"""QuantizedTensor: its stored forms, its checks, and how it composes."""

import copy
import dataclasses
import io
from pathlib import Path

import pytest
import safetensors.torch
import torch

import tilewright as tw
from tilewright._kernels.formats import NAMES
from tilewright._testing.comparison import same_bits

# Written once from `fixture_input()` in every format. Never write them again: a new version gets new files.
FIXTURES = Path(__file__).parents[1] / "fixtures"


def fixture_input():
    return (torch.arange(2 * 37) * 29 % 67 - 31.0).reshape(2, 37) / 8


def assert_same(q, expected):
    assert isinstance(q.shape, torch.Size)
    assert (q.format, q.shape) == (expected.format, expected.shape)
    assert same_bits(q.data, expected.data)
    assert same_bits(q.scale, expected.scale)
    assert q.block_scales is expected.block_scales or same_bits(q.block_scales, expected.block_scales)


def saved_and_loaded(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True, **options)


@pytest.mark.parametrize("format", NAMES)
def test_round_trips(format, native):
    q = tw.quantize(torch.randn(3, 37), format)
    moved = q.to(native.device)
    assert moved.device.type == native.device
    stored = safetensors.torch.load(safetensors.torch.save(moved.state_dict()))
    assert_same(tw.QuantizedTensor.from_state_dict(stored), q)
    assert_same(saved_and_loaded(moved, map_location="cpu"), q)
    assert_same(copy.deepcopy(moved).cpu(), q)
    assert tw.dequantize(saved_and_loaded(q, map_location="meta")).shape == (3, 37)


@pytest.mark.parametrize("format", NAMES)
def test_version_1_files_still_open_and_are_still_what_we_write(format):
    expected = tw.quantize(fixture_input(), format)
    state = safetensors.torch.load_file(FIXTURES / "quantized_v1.safetensors")
    pickled = torch.load(FIXTURES / "quantized_v1.pt", weights_only=True)
    for q in (tw.QuantizedTensor.from_state_dict(state, prefix=f"{format}."), pickled[format]):
        assert_same(q, expected)
        torch.testing.assert_close(tw.dequantize(q), fixture_input(), rtol=0.26, atol=0.26)


def test_sizes():
    x = torch.randn(8, 64)
    sizes = {"fp8_e5m2": 512, "fp6_e2m3": 384, "fp4_e2m1": 256, "nvfp4": 256 + 32, "mxfp6": 384 + 16}
    assert {format: tw.quantize(x, format).nbytes - 4 for format in sizes} == sizes


@pytest.mark.parametrize(
    ("key", "change", "error", "message"),
    [
        ("data", lambda data: data[:, :-1], ValueError, r"data must have shape \(4, 16\)"),
        ("data", lambda data: data.float(), TypeError, "data must be a torch.uint8 tensor"),
        ("block_scales", lambda blocks: blocks[:-1], ValueError, r"block_scales must have shape \(4, 2\)"),
        ("block_scales", None, ValueError, "must have the key 'block_scales'"),
        ("scale", lambda scale: scale[None], ValueError, r"scale must have shape \(\)"),
        ("scale", lambda scale: scale.to("meta"), ValueError, "scale must be on cpu"),
        ("shape", lambda shape: shape * 1000, ValueError, "data must have shape"),
        ("shape", lambda shape: -shape, ValueError, "shape must hold non-negative integers"),
        ("format", lambda name: name[:-1], ValueError, "format must be one of .* got 'nvfp'"),
        ("version", lambda version: version + 2, ValueError, "version must be 1 or 2.* got 3"),
        ("version", None, ValueError, "must have the key 'version'"),
    ],
)
def test_a_damaged_state_is_refused(key, change, error, message):
    state = tw.quantize(torch.randn(4, 32), "nvfp4").state_dict()
    value = state.pop(key)
    if change:
        state[key] = change(value)
    with pytest.raises(error, match=f"^from_state_dict: .*{message}"):
        tw.QuantizedTensor.from_state_dict(state)


@pytest.mark.parametrize("scale", [-1.0, 0.0, 1e-42, float("inf")])
def test_a_scale_that_quantize_never_writes_is_refused(scale):
    q = dataclasses.replace(tw.quantize(torch.randn(4, 32), "fp8_e4m3"), scale=torch.tensor(scale))
    for load in (saved_and_loaded, lambda q: tw.QuantizedTensor.from_state_dict(q.state_dict())):
        with pytest.raises(ValueError, match="scale must be between"):
            load(q)


def test_a_negative_block_scale_is_refused():
    state = tw.quantize(torch.randn(4, 32), "nvfp4").state_dict()
    state["block_scales"][1, 1] |= 0x80
    with pytest.raises(ValueError, match="block_scales must not be negative"):
        tw.QuantizedTensor.from_state_dict(state)


@pytest.mark.parametrize("format", ["fp4_e2m1", "nvfp4"])
def test_a_scale_that_records_a_nan_still_loads(format):
    q = tw.quantize(torch.full((2, 32), float("nan")), format)
    assert tw.dequantize(tw.QuantizedTensor.from_state_dict(saved_and_loaded(q).state_dict())).isnan().all()


def test_a_freed_part_is_refused():
    q = tw.quantize(torch.randn(4, 32), "nvfp4")
    q.block_scales.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^dequantize: block_scales must lie inside its storage"):
        tw.dequantize(q)


@pytest.mark.parametrize("changes", [{"shape": (4, 64)}, {"format": "mxfp4"}, {"format": "fp4_e2m1"}, {"data": None}])
def test_an_inconsistent_tensor_is_refused(changes):
    q = dataclasses.replace(tw.quantize(torch.randn(4, 32), "nvfp4"), **changes)
    for use in (tw.dequantize, saved_and_loaded, tw.QuantizedTensor.state_dict):
        with pytest.raises((TypeError, ValueError), match=r"(data|block_scales) must"):
            use(q)


def test_a_pickle_of_a_later_version_is_refused(monkeypatch):
    q = tw.quantize(torch.randn(4), "fp8_e4m3")
    state = {**q.__getstate__(), "version": 3}
    monkeypatch.setattr(tw.QuantizedTensor, "__getstate__", lambda self: state)
    with pytest.raises(ValueError, match="version must be 1"):
        saved_and_loaded(q)


def test_a_dtype_is_no_device():
    with pytest.raises(TypeError, match="dequantize"):
        tw.quantize(torch.randn(4), "nvfp4").to(torch.float16)


def test_strided_parts_read_the_same(place):
    q = tw.quantize(torch.randn(6, 64, device=place.device), "nvfp4")
    rows = tw.QuantizedTensor(q.data[::2], q.scale, q.block_scales[::2], "nvfp4", (3, 64))
    assert same_bits(tw.dequantize(rows), tw.dequantize(q)[::2])


def test_passes_through_one_compiled_graph(native):
    def requantize(q):
        return tw.quantize(tw.dequantize(q) * 2, "mxfp6")

    backend = "inductor" if native.device == "cuda" else "aot_eager"
    compiled = torch.compile(requantize, fullgraph=True, dynamic=True, backend=backend)
    for shape in ((5, 70), (9, 130)):
        q = tw.quantize(torch.randn(shape, device=native.device), "mxfp6")
        assert_same(compiled(q), requantize(q))
