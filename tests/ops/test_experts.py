import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from places import EVERYWHERE, TRITON

import tilewright as tw
from tilewright._kernels.product import Term
from tilewright._ops.experts import GROUPED_SWIGLU, LORA_MOE_SWIGLU
from tilewright._ops.experts.reference import LowRank
from tilewright._ops.experts.terms import GateTerm
from tilewright._runtime import targets
from tilewright._testing.suite import FLOATS, call

# On a GPU each layout would be a compilation.
on_cpus = pytest.mark.parametrize("where", [place for place in EVERYWHERE if place.backend == "cpu"], ids=str)
on_triton = pytest.mark.parametrize("where", TRITON, ids=str)


def experts(count=3, size_k=16, width=32, device="cpu"):
    shapes = (count, size_k, width), (count, size_k, width), (count, width, size_k)
    return [(torch.randn(shape, device=device) / 4).requires_grad_() for shape in shapes]


def matrices(make, count, size_k, columns, transposed):
    return (
        make.randn(count, columns, size_k, scale=0.3).mT
        if transposed
        else make.randn(count, size_k, columns, scale=0.3)
    )


@on_cpus
@given(st.lists(st.integers(0, 20), min_size=1, max_size=5), st.integers(0, 40), st.integers(0, 40), st.booleans())
def test_any_group_sizes(where, sizes, size_k, columns, transposed):
    def arguments(make):
        weights = matrices(make, len(sizes), size_k, columns, transposed)
        return call(make.randn(sum(sizes), size_k + 1)[:, 1:], weights, make.tensor(sizes, dtype=torch.int16))

    where.check("grouped_matmul", arguments)


# From 4 on: a result that hangs on a lone sum misses its limit whenever that sum cancels, in any order of addition.
SIZES = st.integers(4, 30), st.integers(1, 3), st.integers(1, 5), st.integers(4, 40), st.integers(4, 40)


@on_cpus
@given(*SIZES, st.tuples(*[st.booleans()] * 3), st.sampled_from(FLOATS))
def test_any_routing(where, tokens, top_k, count, size_k, width, flips, dtype):
    def arguments(make):
        shapes = (size_k, width), (size_k, width), (width, size_k + 2)
        weights = [matrices(make, count, *shape, flip) for shape, flip in zip(shapes, flips, strict=True)]
        ids = make.randint(count, top_k, tokens, dtype=torch.int32).T  # a token may choose an expert twice
        return call(make.randn(tokens, size_k), *weights, ids, make.rand(top_k, tokens).T)

    where.check("moe_swiglu", arguments, dtype)


GATINGS = st.fixed_dictionaries(
    {"limit": st.none() | st.sampled_from([0.5, 2.0]), "limit_activated": st.booleans()},
    optional={"up_offset": st.sampled_from([1.0, -0.25]), "interleaved": st.booleans()},
)
ACTIVATIONS = [{}, {"alpha": 1.702}, {"gate_activation": "gelu"}, {"gate_activation": "gelu_tanh"}]


@on_cpus
@given(*SIZES, GATINGS, st.sampled_from(ACTIVATIONS), st.tuples(*[st.booleans()] * 4))
def test_any_gate_and_biases(where, tokens, top_k, count, size_k, width, gating, activation, choices):
    def arguments(make):
        joined, *biased = choices
        columns = (2 * width, None, size_k) if joined or gating.get("interleaved") else (width, width, size_k)
        weights = [
            n and matrices(make, count, k, n, joined) for k, n in zip((size_k, size_k, width), columns, strict=True)
        ]
        names = zip(("gate_bias", "up_bias", "down_bias"), columns, biased, strict=True)
        biases = {name: make.randn(n, count).T for name, n, wanted in names if n and wanted}
        routing = make.randint(count, tokens, top_k), make.rand(tokens, top_k)
        return call(make.randn(tokens, size_k), *weights, *routing, **biases, **gating, **activation)

    where.check("moe_swiglu", arguments)


@on_cpus
@given(st.integers(1, 20), st.integers(1, 40), *[st.none() | st.integers(0, 20)] * 2, st.tuples(*[st.booleans()] * 4))
def test_any_adapters(where, tokens, width, rank_in, rank_out, flips):
    def arguments(make):
        weights = matrices(make, 3, 24, 2 * width, flips[0]), matrices(make, 3, width, 17, flips[1])
        updates = [
            None
            if rank is None
            else LowRank(matrices(make, 3, k, rank, flips[2]), matrices(make, 3, rank, n, flips[3]), -1.5)
            for (_, k, n), rank in zip((each.shape for each in weights), (rank_in, rank_out), strict=True)
        ]
        return call(make.randn(tokens, 24), *weights, make.randint(3, tokens, 2), make.rand(tokens, 2), *updates)

    where.check("lora_moe_swiglu", arguments)


@on_triton
@pytest.mark.parametrize(("target", "lengths"), [("sm90", (600, 601, 608, 5000)), ("gfx942", (33, 40, 41, 500))])
def test_new_token_counts_need_no_other_kernels(where, target, lengths, monkeypatch):
    def launcher(kernel, **constants):
        # Triton's interpreter keeps the decorator's options in `kwargs`.
        free = (
            getattr(kernel, "do_not_specialize", None) or getattr(kernel, "kwargs", {}).get("do_not_specialize") or ()
        )

        def launch(grid, *arguments):
            named = zip(kernel.arg_names, arguments, strict=False)
            fixed = [value for name, value in named if isinstance(value, int | tuple | None) and name not in free]
            launches[-1].append((kernel, constants, fixed))

        return launch

    for module in ("gpu_groups", "gpu_routing", "gpu_sorting", "gpu_passes", "gpu_hopper_groups"):
        monkeypatch.setattr(f"tilewright._ops.experts.{module}.launcher", launcher)
    launches = []
    for tokens in lengths:
        launches.append([])
        shapes = (tokens, 128), (4, 128, 256), (4, 128, 128), (tokens, 2), (4, 128, 8), (4, 8, 256), (4, 8, 128)
        x, w_in, w_out, scales, a, b_in, b_out = (
            torch.empty(shape, device="meta", dtype=torch.bfloat16, requires_grad=True) for shape in shapes
        )
        with targets.use_target(targets.TARGETS[target]), tw.use_backend("triton"):
            y = LORA_MOE_SWIGLU.function(x, w_in, w_out, scales.long(), scales, LowRank(a, b_in), LowRank(a, b_out))
            y = y + tw.moe_swiglu(x, w_in, None, w_out, scales.long(), scales, down_bias=b_out[:, 0], limit=7.0)
            (y + tw.moe_swiglu(x, w_in, None, w_out, scales.long(), scales)).sum().backward()
    assert len(launches[0]) > 20
    assert all(each == launches[0] for each in launches)


@on_triton
@pytest.mark.parametrize(("tokens", "top_k", "count"), [(171, 3, 5), (1025, 1, 33), (300, 7, 70)])
def test_choices_are_sorted_stably(where, tokens, top_k, count, monkeypatch):
    from tilewright._ops.experts import gpu_sorting

    monkeypatch.setattr(gpu_sorting, "_SCAN", gpu_sorting._SCAN._replace(elements=16))  # so that it takes two turns
    ids, weights = torch.randint(-1, count + 1, (tokens, top_k)), torch.rand(tokens, top_k)
    sizes, choices = gpu_sorting.sort_by_expert(ids.to(where.device), weights.to(where.device), count)
    exists = (ids >= 0) & (ids < count)
    order = (chosen := ids.where(exists, 0).view(-1)).argsort(stable=True)
    assert torch.equal(sizes.cpu(), chosen.bincount(minlength=count))
    assert torch.equal(choices.tokens.cpu(), order // top_k)
    assert torch.equal(choices.positions.cpu().view(-1), order.argsort())
    expected = weights.where(exists, torch.nan).view(-1)[order]
    torch.testing.assert_close(choices.scales.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_matches_a_loop_over_tokens(place):
    gate, up, down = weights = experts(device=place.device)
    x, scales = torch.randn(7, 16, device=place.device), torch.rand(7, 2, device=place.device)
    ids = torch.randint(3, (7, 2), device=place.device)
    gate, up, down = (matrix.double()[ids] for matrix in (gate, up, down))
    hidden = F.silu(torch.einsum("tk,tjki->tji", x.double(), gate)) * torch.einsum("tk,tjki->tji", x.double(), up)
    expected = torch.einsum("tji,tjin,tj->tn", hidden, down, scales.double())
    torch.testing.assert_close(tw.moe_swiglu(x, *weights, ids, scales), expected.float())


def test_gpt_oss_gate_matches_a_loop_over_tokens(place):
    shapes = (7, 16), (3, 16, 40), (3, 20, 16), (3, 40), (3, 16), (7, 2)
    leaves = [(torch.randn(shape, device=place.device) / 2).requires_grad_() for shape in shapes]
    ids, options = torch.randint(3, (7, 2), device=place.device), {"alpha": 1.702, "limit": 1.0, "up_offset": 1.0}
    x, w_in, w_out, gate_bias, down_bias, scales = leaves
    y = tw.moe_swiglu(
        x, w_in, None, w_out, ids, scales, gate_bias=gate_bias, down_bias=down_bias, interleaved=True, **options
    )

    x, w_in, w_out, gate_bias, down_bias, scales = (each.double() for each in leaves)
    both = torch.einsum("tk,tjki->tji", x, w_in[ids]) + gate_bias[ids]
    gate, up = both[..., ::2].clamp(max=1), both[..., 1::2].clamp(-1, 1)
    rows = torch.einsum("tji,tjin->tjn", (up + 1) * gate * torch.sigmoid(1.702 * gate), w_out[ids]) + down_bias[ids]
    expected = torch.einsum("tjn,tj->tn", rows, scales).float()
    torch.testing.assert_close(y, expected)
    dy = torch.randn_like(y)
    torch.testing.assert_close(torch.autograd.grad(y, leaves, dy), torch.autograd.grad(expected, leaves, dy))


@pytest.mark.parametrize("column", [0, 1])
def test_a_limit_hides_no_nan(place, column):
    x, w_in, w_out, bias = (torch.ones(shape, device=place.device) for shape in ((1, 4), (1, 4, 2), (1, 1, 4), (1, 2)))
    bias[0, column] = torch.nan
    sizes = torch.tensor([1], device=place.device)
    assert tw.grouped_swiglu(x, w_in, None, w_out, sizes, gate_bias=bias, limit=2.0).isnan().all()


def test_float16_gradients_overflow_only_if_weighted_ones_would(place):
    new = functools.partial(torch.full, device=place.device, dtype=torch.float16)
    x, ids = new((1, 16), 2**-4, requires_grad=True), torch.zeros(1, 1, dtype=torch.int64, device=place.device)
    y = tw.moe_swiglu(x, new((1, 16, 32), 2**-4), None, new((1, 16, 16), 8.0), ids, new((1, 1), 2**-6), limit=7.0)
    assert torch.autograd.grad(y, x, new((1, 16), 1024.0))[0].isfinite().all()


@pytest.mark.parametrize(("rank", "transposed"), [(16, True), (80, False)])
def test_low_rank_terms_join_the_gating_products(place, rank, transposed):
    rows, dtype = (1100, torch.bfloat16) if place.device == "cuda" else (40, torch.float32)  # enough for Hopper
    sizes, size_k, width = torch.tensor([rows - 7, 0, 7], device=place.device), 72, 40
    x, low = (torch.randint(-1, 2, (rows, k), device=place.device).to(dtype) for k in (size_k, rank))
    w, b = (torch.randint(-1, 2, (3, k, 2 * width), device=place.device).to(dtype) / 8 for k in (size_k, rank))
    w, b = (w.mT.contiguous().mT, b.mT.contiguous().mT) if transposed else (w, b)
    exact = torch.einsum(
        "tk,tkn->tn", torch.cat([x, low], 1).double(), torch.cat([w, b], 1).double().repeat_interleave(sizes, 0)
    )
    (w_gate, w_up), (b_gate, b_up) = w.chunk(2, 2), b.chunk(2, 2)
    groups = GROUPED_SWIGLU.choose(x).kernels.by_sizes("grouped_swiglu", sizes, x, (w_gate, w_up))
    hidden, gate_up, dgate_up = (x.new_empty(rows, columns) for columns in (width, 2 * width, 2 * width))

    groups.gate(x, w_gate, w_up, hidden, gate_up, GateTerm(low, b_gate, b_up))
    groups.gate_backward(x, w_gate, gate_up, dgate_up, torch.empty_like(hidden), None, Term(low, b_gate))

    assert torch.equal(gate_up.double(), exact)
    gate, up = exact.requires_grad_().chunk(2, 1)
    expected = F.silu(gate) * up
    torch.testing.assert_close(hidden, expected.to(dtype))
    torch.testing.assert_close(dgate_up, torch.autograd.grad(expected, exact, gate)[0].to(dtype))


def test_an_empty_expert_is_not_read_and_gets_zero_gradients(place):
    weights = experts(device=place.device)
    for matrix in weights:
        matrix.detach()[1] = torch.nan
    y = tw.grouped_swiglu(
        torch.randn(9, 16, device=place.device), *weights, torch.tensor([4, 0, 5], device=place.device)
    )
    assert y.isfinite().all()
    for grad in torch.autograd.grad(y.sum(), weights):
        assert grad[1].eq(0).all()
        assert grad[::2].ne(0).all()


def test_gradients_have_the_layout_of_transposed_parameters():
    gate_up, down = torch.randn(3, 64, 16, requires_grad=True), torch.randn(3, 16, 32, requires_grad=True)
    y = tw.grouped_swiglu(torch.randn(9, 16), gate_up.mT, None, down.mT, torch.tensor([4, 2, 3]))
    assert all(grad.is_contiguous() for grad in torch.autograd.grad(y.sum(), (gate_up, down)))


def test_autocast(native):
    weights, x = experts(device=native.device), torch.randn(9, 16, device=native.device)
    sizes = torch.tensor([4, 2, 3], device=native.device)
    with torch.autocast(native.device, torch.bfloat16):
        y = tw.grouped_swiglu(x, *weights, sizes)
    assert torch.equal(y, tw.grouped_swiglu(x.bfloat16(), *(matrix.bfloat16() for matrix in weights), sizes))
    assert all(grad.dtype == torch.float32 for grad in torch.autograd.grad(y.sum(), weights))


WRONG_SIZES = [[4, 2, 2], [4, 2, 400], [12, -3, 0], [2**32 + 4, 2, 3], [2**63 - 1, 2**63 - 1, 11]]


@pytest.mark.parametrize("sizes", WRONG_SIZES)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_wrong_sizes_raise_on_a_cpu(sizes, backend):
    with tw.use_backend(backend), pytest.raises(ValueError, match="grouped_swiglu: group_sizes must"):
        tw.grouped_swiglu(torch.randn(9, 16), *experts(), torch.tensor(sizes))


@on_triton
@pytest.mark.parametrize("sizes", WRONG_SIZES)
def test_wrong_sizes_give_nan_on_a_gpu(where, sizes, monkeypatch):
    x, weights = torch.randn(9, 16, device=where.device), experts(device=where.device)[0]
    sizes = torch.tensor(sizes, device=where.device)
    with where.entered():
        y = tw.grouped_matmul(x, weights, sizes)
        assert y.isnan().all()
        assert torch.autograd.grad(y.sum(), weights)[0].isnan().all()
        monkeypatch.setenv("TILEWRIGHT_DEBUG", "1")
        with pytest.raises(ValueError, match="grouped_matmul: group_sizes must"):
            tw.grouped_matmul(x, weights, sizes)


@pytest.mark.parametrize("wrong", [-1, 3, 2**32])
def test_an_expert_that_does_not_exist(place, wrong, monkeypatch):
    ids = torch.tensor([[0, 1], [2, wrong], [1, 2]], device=place.device)
    arguments = (
        torch.randn(3, 16, device=place.device),
        *experts(device=place.device),
        ids,
        torch.ones_like(ids).float(),
    )
    if place.backend == "triton":
        assert tw.moe_swiglu(*arguments).isnan().sum(1).tolist() == [0, 16, 0]
        monkeypatch.setenv("TILEWRIGHT_DEBUG", "1")
    with pytest.raises(IndexError, match=f"moe_swiglu: expert_ids must be between 0 and 2; got {wrong}"):
        tw.moe_swiglu(*arguments)


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, r"x must have shape \(T, K\)", {"x": torch.ones(1, 4, 16)}),
        (ValueError, r"w_gate must have shape \(E > 0, 16, N\); got \(3, 32, 16\)", {"w_gate": torch.ones(3, 32, 16)}),
        (ValueError, r"w_up must have shape \(3, 16, 32\)", {"w_up": torch.ones(2, 16, 32)}),
        (ValueError, r"w_down must have shape \(3, 16, N\)", {"w_up": None}),
        (ValueError, "w_gate must have an even last axis", {"w_gate": torch.ones(3, 16, 65), "w_up": None}),
        (TypeError, "w_down must have dtype torch.float32", {"w_down": torch.ones(3, 32, 16).half()}),
        (ValueError, r"gate_bias must have shape \(3, 32\)", {"gate_bias": torch.ones(32)}),
        (ValueError, r"down_bias must have shape \(3, 16\)", {"down_bias": torch.ones(3, 32)}),
        (TypeError, "up_bias must have dtype torch.float32", {"up_bias": torch.ones(3, 32).half()}),
        (ValueError, "w_up must be None with interleaved=True", {"interleaved": True}),
        (ValueError, "gate_activation must be one of", {"gate_activation": "relu"}),
        (ValueError, "alpha must be 1 unless", {"gate_activation": "gelu", "alpha": 2}),
        (ValueError, "limit must be between 0.0 and inf", {"limit": -1}),
        (TypeError, "expert_ids must be an integer tensor", {"expert_ids": torch.ones(4, 2)}),
        (ValueError, r"expert_ids must have shape \(4, top_k\)", {"expert_ids": torch.ones(4).long()}),
        (ValueError, r"expert_weights must have shape \(4, 2\)", {"expert_weights": torch.ones(4, 1)}),
    ],
)
def test_bad_input(error, message, changes):
    arguments = dict(zip(("w_gate", "w_up", "w_down"), experts(), strict=True))
    arguments |= {"x": torch.ones(4, 16), "expert_ids": torch.ones(4, 2).long(), "expert_weights": torch.ones(4, 2)}
    with pytest.raises(error, match=f"moe_swiglu: {message}"):
        tw.moe_swiglu(**arguments | changes)


@pytest.mark.parametrize(("error", "sizes"), [(TypeError, [4, 2, 3]), (ValueError, torch.tensor([4, 5]))])
def test_sizes_are_a_tensor_with_one_for_each_expert(error, sizes):
    with pytest.raises(error, match="grouped_matmul: group_sizes must"):
        tw.grouped_matmul(torch.ones(9, 16), experts()[0], sizes)


@pytest.mark.gpu
def test_a_graph_of_many_rows_replays_on_new_sizes():
    x, weights = (torch.randint(-1, 2, shape, device="cuda").bfloat16() for shape in ((3000, 72), (3, 72, 264)))
    sizes = torch.tensor([1000, 1000, 1000], device="cuda")
    tw.grouped_matmul(x, weights, sizes)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = tw.grouped_matmul(x, weights, sizes)
    sizes.copy_(torch.tensor([2935, 0, 65]))
    graph.replay()
    assert torch.equal(
        y.double(), torch.cat([x[:2935].double() @ weights[0].double(), x[2935:].double() @ weights[2].double()])
    )
    sizes[1] = 7
    graph.replay()
    assert y.isnan().all()
