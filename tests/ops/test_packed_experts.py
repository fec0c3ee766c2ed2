"""The experts' ops on quantized weights."""

import gc

import pytest
import test_promises
import torch
from hypothesis import given
from hypothesis import strategies as st
from places import EVERYWHERE, TRITON
from torch.autograd.graph import saved_tensors_hooks

import tilewright as tw
from tilewright._kernels.formats import FORMATS, NAMES
from tilewright._ops.experts import LORA_MOE_SWIGLU, MOE_SWIGLU
from tilewright._ops.experts.cases import packed_stack
from tilewright._ops.experts.reference import LowRank
from tilewright._runtime.registry import OPS
from tilewright._testing.suite import FLOATS, Inputs, call

on_cpus = pytest.mark.parametrize("where", [place for place in EVERYWHERE if place.backend == "cpu"], ids=str)
on_triton = pytest.mark.parametrize("where", TRITON, ids=str)


@st.composite
def packings(draw):
    format = draw(st.sampled_from(NAMES))
    options = {"format": format, "along_k": draw(st.booleans()), "permuted": draw(st.booleans())}
    options["scale_by_row"] = draw(st.booleans())
    if FORMATS[format].takes_groups:
        options["group_size"] = draw(st.sampled_from([None, -1, 7, 32]))
    return options | {"symmetric": format not in ("int4", "int8") or draw(st.booleans())}


def stack(make, shape, packing):
    return packed_stack(make, shape, **packing) if packing else make.randn(*shape, scale=0.3)


def routed(tokens, size_k, width, gate, up, down, experts=3):
    """`up` is "joined" for one [gate | up]."""

    def arguments(make):
        w_gate = stack(make, (experts, size_k, width * (1 + (up == "joined"))), gate)
        w_up = None if up == "joined" else stack(make, (experts, size_k, width), up)
        routing = make.randint(experts, tokens, 2), make.rand(tokens, 2)
        x = make.randn(tokens, size_k + 1)[:, 1:]
        return call(x, w_gate, w_up, stack(make, (experts, width, size_k), down), *routing)

    return arguments


def adapted(tokens, size_k, width, packing, experts=3):
    def arguments(make):
        (x, w_in, _, w_out, *routing), _ = routed(tokens, size_k, width, packing, "joined", packing, experts)(make)
        updates = [
            LowRank(make.randn(experts, k, 5, scale=0.2), make.randn(experts, 5, n, scale=0.2), 1.5)
            for _, k, n in (w_in.shape, w_out.shape)
        ]
        return call(x, w_in, w_out, *routing, *updates)

    return arguments


@on_cpus
@given(st.lists(st.integers(0, 20), min_size=1, max_size=4), st.integers(0, 70), st.integers(0, 70), packings())
def test_any_product(where, sizes, size_k, columns, packing):
    def arguments(make):
        weights = stack(make, (len(sizes), size_k, columns), packing)
        return call(make.randn(sum(sizes), size_k), weights, make.tensor(sizes, dtype=torch.int16))

    where.check("grouped_matmul", arguments)


@on_cpus
@given(
    *(st.integers(8, 30), st.integers(1, 70), st.integers(8, 40)),
    packings(),
    st.sampled_from(["joined", None]) | packings(),
    st.none() | packings(),
    st.sampled_from(FLOATS),
)
def test_any_mix_of_weights(where, tokens, size_k, width, gate, up, down, dtype):
    where.check("moe_swiglu", routed(tokens, size_k, width, gate, up, down), dtype)


# With only a few values in a gradient, eager PyTorch's error is too much a matter of luck to be a limit.
@on_cpus
@given(st.integers(8, 20), st.integers(1, 70), st.integers(8, 40), packings())
def test_any_adapters(where, tokens, size_k, width, packing):
    where.check("lora_moe_swiglu", adapted(tokens, size_k, width, packing))


INT4, NVFP4 = {"format": "int4", "group_size": 32, "symmetric": False}, {"format": "nvfp4", "scale_by_row": True}
PERMUTED = INT4 | {"permuted": True}


@on_triton
@pytest.mark.parametrize(
    ("gate", "up", "down"),
    [
        (PERMUTED, "joined", PERMUTED),
        (INT4, NVFP4, None),
        (INT4 | {"along_k": False}, None, PERMUTED | {"along_k": False}),
    ],
    ids=["permuted", "two formats", "along N"],
)
def test_mixed_weights_in_triton(where, gate, up, down):
    where.check("moe_swiglu", routed(3, 64, 32, gate, up, down), torch.float16)


@on_triton
@pytest.mark.parametrize(("gate", "up"), [(INT4, "joined"), (INT4, NVFP4), (INT4, {"format": "int8"})])
def test_hoppers_tall_tiles(where, gate, up, monkeypatch):
    from tilewright._ops.experts import gpu_packed_groups

    if where.device == "cpu":
        monkeypatch.setattr(gpu_packed_groups, "_TILES", {"default": gpu_packed_groups._TILES["sm90"]})
    where.check("moe_swiglu", routed(50, 160, 32, gate, up, {"format": "fp8_e4m3"}, experts=2), torch.float16)


@on_triton
def test_few_rows_expand_nothing_and_many_expand_a_bounded_part(where, monkeypatch):
    from tilewright._ops.experts import gpu_packed_groups

    expanded, dequantize = [], gpu_packed_groups.dequantize
    monkeypatch.setattr(gpu_packed_groups, "dequantize", lambda q, to: expanded.append(to.nbytes) or dequantize(q, to))
    with where.entered():
        tw.moe_swiglu(*routed(2, 64, 32, INT4, "joined", INT4)(Inputs(torch.float16, where.device))[0])
    assert not expanded

    monkeypatch.setattr(gpu_packed_groups, "_MOST_EXPANDED_BYTES", most := 2 * 128 * 96 * 2)
    tokens = 600 if where.device == "cuda" else 10  # enough for Hopper; the odd groups are not decoded in registers
    where.check("lora_moe_swiglu", adapted(tokens, 128, 96, INT4 | {"group_size": 24}), torch.float16)
    assert len(expanded) == 2 * (3 + 2)
    assert max(expanded) == most


def test_nothing_expanded_is_saved_or_kept(native):
    args, _ = adapted(2, 256, 128, INT4)(Inputs(torch.bfloat16, native.device))
    size, saved = 3 * 256 * 128, []
    before = {id(each): each for each in gc.get_objects() if type(each) is torch.Tensor}  # other tests' too
    with saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = LORA_MOE_SWIGLU.function(*args)
    y.sum().backward(retain_graph=True)
    alive = [each for each in gc.get_objects() if type(each) is torch.Tensor and id(each) not in before]
    assert args[1].mT.data.data_ptr() in [tensor.data_ptr() for tensor in saved]
    assert not [t for t in saved + alive if t.dtype is torch.bfloat16 and t.numel() in (size, 2 * size)]


def test_a_damaged_permutation_reads_nothing_out_of_bounds(place):
    weights = packed_stack(Inputs(torch.float32, place.device), (2, 32, 8), **PERMUTED)
    weights.mT.permutation[1, 3] = 2**30
    x, sizes = torch.randn(5, 32, device=place.device), torch.tensor([2, 3], device=place.device)
    if place.backend == "cpu":
        with pytest.raises(ValueError, match="permutation must hold each column below 32 once"):
            tw.grouped_matmul(x, weights, sizes)
    else:
        assert tw.grouped_matmul(x, weights, sizes).isnan().all(1).tolist() == [False] * 2 + [True] * 3


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q: q, ValueError, r"w_gate must have shape \(E > 0, 64, N\); got \(3, 32, 64\)"),
        (lambda q: q.to("meta").mT, ValueError, "w_gate must be on cpu"),
        (lambda q: tw.quantize(torch.ones(64), "int4").mT, ValueError, "w_gate must have shape"),
        (lambda q: setattr(q, "data", q.data[:2]) or q.mT, ValueError, "w_gate: data must have shape"),
        (lambda q: setattr(q, "block_scales", None) or q.mT, TypeError, "w_gate: block_scales must be"),
    ],
)
def test_bad_weights_are_refused_by_name(change, error, message):
    (x, w_gate, *others), _ = routed(2, 64, 16, INT4, "joined", INT4)(Inputs(torch.float32, "cpu"))
    with pytest.raises(error, match=f"^moe_swiglu: {message}"):
        MOE_SWIGLU.function(x, change(w_gate.mT), *others)


@on_cpus
@pytest.mark.parametrize("tokens", [1, 40])
def test_int8_activations_round_only_the_forward(where, tokens):
    args, _ = routed(tokens, 128, 64, INT4, "joined", INT4)(Inputs(torch.float32, "cpu"))
    x, w_gate, sizes = torch.randn(tokens, 128, requires_grad=True), args[1], torch.tensor([0, tokens, 0])
    with where.entered():
        exact, rounded = (tw.moe_swiglu(*args, activations=each) for each in (None, "int8"))
        products = [tw.grouped_matmul(x, w_gate, sizes, activations=each) for each in (None, "int8")]
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in products))
    error = (rounded - exact).norm() / exact.norm()
    assert error < 0.03
    assert error > 1e-4 or where.name == "portable"


def test_unknown_activations_are_refused():
    with pytest.raises(ValueError, match="moe_swiglu: activations must be one of None, 'int8'; got 'int4'"):
        tw.moe_swiglu(*routed(2, 64, 16, INT4, "joined", INT4)(Inputs(torch.float32, "cpu"))[0], activations="int4")


@pytest.mark.parametrize(("op", "case"), [("grouped_matmul", "packed mxfp4"), ("lora_moe_swiglu", "packed nf4")])
@pytest.mark.parametrize(
    "promise",
    [
        "default_is_not_the_reference",
        "meta_tensors_give_shapes_and_dtypes",
        "backward_runs_twice",
        "checkpointing_changes_nothing",
        "flops_are_counted_as_for_pytorch",
        "opcheck",
        pytest.param("cuda_graph_replays_on_new_inputs", marks=pytest.mark.gpu),
    ],
)
def test_a_promise_is_kept(op, case, promise, native):
    keep_promise(op, case, promise, native)


def test_packed_stacks_compile_with_dynamic_shapes(native):
    keep_promise("grouped_matmul", "packed mxfp4", "compiles_whole_with_dynamic_shapes", native)


def keep_promise(op, case, promise, native):
    sample, test = test_promises.Sample(OPS[op]), getattr(test_promises, f"test_{promise}")
    (sample.case,) = (each for each in sample.op.suite.cases if each.name == case)
    test(*(sample, native)[: test.__code__.co_argcount])
