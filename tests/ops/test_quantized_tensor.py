"""QuantizedTensor: its stored forms, its checks, and how it composes."""

import copy
import dataclasses
import io
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from test_quantize import UNGROUPED

import tilewright as tw
from tilewright._kernels.formats import NAMES
from tilewright._kernels.formats.operand import Parts
from tilewright._runtime.torch_internals import pytree
from tilewright._testing.comparison import same_bits

# Written once from `fixture_input()`. Never write them again: a new version gets new files.
FIXTURES = Path(__file__).parents[1] / "fixtures"


def fixture_input():
    return (torch.arange(2 * 37) * 29 % 67 - 31.0).reshape(2, 37) / 8


def version_2_samples():
    x, columns = fixture_input(), torch.arange(37, dtype=torch.int32) * 5 % 37
    zero_points = tw.quantize(x[:, columns].half(), "int4", group_size=8, symmetric=False)
    by_row = tw.quantize(x / torch.tensor([[2.0], [0.5]]), "fp8_e4m3", scale=1.0)
    return {
        "int8": tw.quantize(x, "int8"),
        "int4": tw.quantize(x.bfloat16(), "int4", group_size=16),
        "nf4": tw.quantize(x, "nf4", group_size=32),
        "blocks": tw.quantize(x, "fp8_e4m3", group_size=(2, 16)),
        "permuted": dataclasses.replace(zero_points, permutation=columns),
        "by_row": dataclasses.replace(by_row, scale=torch.tensor([2.0, 0.5])),
    }


def assert_same(q, expected):
    assert isinstance(q.shape, torch.Size)
    assert (q.format, q.shape, q.group_size) == (expected.format, expected.shape, expected.group_size)
    for name in Parts._fields:
        part, expected_part = getattr(q, name), getattr(expected, name)
        assert part is expected_part or same_bits(part, expected_part), name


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


@pytest.mark.parametrize("version", [1, 2])
def test_stored_files_still_open_and_are_still_what_we_write(version):
    samples = version_2_samples() if version == 2 else {name: tw.quantize(fixture_input(), name) for name in UNGROUPED}
    state = safetensors.torch.load_file(FIXTURES / f"quantized_v{version}.safetensors")
    pickled, written = torch.load(FIXTURES / f"quantized_v{version}.pt", weights_only=True), {}
    for name, expected in samples.items():
        for q in (tw.QuantizedTensor.from_state_dict(state, prefix=f"{name}."), pickled[name]):
            assert_same(q, expected)
            torch.testing.assert_close(tw.dequantize(q), fixture_input(), rtol=0.26, atol=0.26)
        assert expected.__getstate__()["version"] == version
        written |= expected.state_dict(f"{name}.")
    torch.testing.assert_close(written, state, rtol=0, atol=0)


def test_sizes():
    x = torch.randn(8, 64)
    sizes = {"fp8_e5m2": 512, "fp6_e2m3": 384, "fp4_e2m1": 256, "nvfp4": 256 + 32, "mxfp6": 384 + 16}
    sizes |= {"int8": 512 + 32, "int4": 256 + 32, "nf4": 256 + 32}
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
    assert_refused(tw.quantize(torch.randn(4, 32), "nvfp4").state_dict(), key, change, error, message)


def assert_refused(state, key, change, error, message):
    value = state.pop(key)
    if change:
        state[key] = change(value)
    with pytest.raises(error, match=f"^from_state_dict: .*{message}"):
        tw.QuantizedTensor.from_state_dict(state)


@pytest.mark.parametrize(
    ("key", "change", "error", "message"),
    [
        ("group_size", lambda size: size * 2, ValueError, r"block_scales must have shape \(2, 3\)"),
        ("group_size", lambda size: size * 0, ValueError, "group_size must be positive"),
        ("group_size", None, ValueError, "must have the key 'group_size'"),
        ("block_scales", lambda scales: scales / 0, ValueError, "block_scales must be finite"),
        ("block_scales", torch.Tensor.double, TypeError, "block_scales must be a torch.float"),
        ("zero_points", lambda zeros: zeros + 16, ValueError, "zero_points must be between 0 and 15"),
        ("zero_points", lambda zeros: zeros[:1], ValueError, r"zero_points must have shape \(2, 5\)"),
        ("permutation", lambda columns: columns + 1, ValueError, "permutation must hold each column below 37 once"),
        ("permutation", lambda columns: columns // 2, ValueError, "permutation must hold each column"),
        ("zero_points", None, ValueError, "must have the key 'zero_points'"),
        ("permutation", None, ValueError, "must have the key 'permutation'"),
        ("keys", None, ValueError, "must have the key 'keys'"),
        ("permutation", torch.Tensor.long, TypeError, "permutation must be a torch.int32"),
    ],
)
def test_a_damaged_state_of_version_2_is_refused(key, change, error, message):
    assert_refused(version_2_samples()["permuted"].state_dict(), key, change, error, message)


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


@pytest.mark.parametrize("format", ["fp4_e2m1", "nvfp4", "int8", "int4", "nf4"])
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


def test_a_pytree_has_a_leaf_for_no_part_that_is_absent():
    samples = version_2_samples()
    for q in (tw.quantize(fixture_input(), "nvfp4"), samples["int4"], samples["permuted"]):
        assert_same(pytree.tree_map(torch.clone, q), q)
        assert all(pytree.key_get(q, path) is leaf for path, leaf in pytree.tree_flatten_with_path(q)[0])


def test_a_tree_of_version_1_still_unflattens():
    q = tw.quantize(fixture_input(), "nvfp4")
    leaves = [{"type": None, "context": None, "children_spec": []}] * 3
    stored = [1, {"type": "tilewright.QuantizedTensor", "context": '["nvfp4", [2, 37]]', "children_spec": leaves}]
    assert json.loads(pytree.treespec_dumps(pytree.tree_structure(q))) == stored
    assert_same(pytree.treespec_loads(json.dumps(stored)).unflatten([q.data, q.scale, q.block_scales]), q)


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
