import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from places import TRITON, Place

import tilewright as tw
from tilewright._ops.attention import cases
from tilewright._runtime.registry import OPS
from tilewright._testing.suite import Case, Inputs
from tilewright._tools.accuracy import check_case

CPU = Place("cpu", "cpu", "cpu")


def operands(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def by_loops(q, k, v, *, causal, window, softcap, slopes, shift):
    """One head, one query at a time, written from the definition."""
    rows, sums = [], []
    for i in range(len(q)):
        position = i + shift
        keys = [j for j in range(len(k)) if -window[0] <= j - position <= (0 if causal else window[1])]
        scores = [softcap * math.tanh(q[i] @ k[j] / math.sqrt(q.shape[1]) / softcap) for j in keys]
        weights = [math.exp(score - slopes * abs(j - position)) for score, j in zip(scores, keys, strict=True)]
        rows.append(sum((w / sum(weights) * v[j] for w, j in zip(weights, keys, strict=True)), 0 * v[0]))
        sums.append(math.log(sum(weights)) if keys else -math.inf)
    return torch.stack(rows), torch.tensor(sums, dtype=torch.float64)


@pytest.mark.parametrize(("align", "shift"), [("top_left", 0), ("bottom_right", -3)])
@pytest.mark.parametrize("causal", [False, True])
def test_the_reference_follows_the_definition(align, shift, causal):
    q, k, v = (x.detach() for x in operands("cpu", (1, 4, 9, 5), (1, 2, 6, 5), (1, 2, 6, 3), dtype=torch.float64))
    slopes, options = torch.rand(4, dtype=torch.float64), {"window": (2, 1), "softcap": 1.5}
    out, lse = tw.attention(
        q, k, v, None, 0.0, causal, alibi_slopes=slopes, causal_align=align, return_lse=True, **options
    )
    for head in range(4):
        rows = q[0, head], k[0, head // 2], v[0, head // 2]
        expected = by_loops(*rows, causal=causal, slopes=slopes[head], shift=shift, **options)
        torch.testing.assert_close((out[0, head], lse[0, head]), expected)


@pytest.mark.parametrize("kind", ["causal", "boolean", "additive"])
def test_means_what_sdpa_means(kind, native):
    q, k, v, bias = operands(native.device, (2, 4, 19, 32), (2, 2, 37, 32), (2, 2, 37, 32), (4, 19, 37))
    options = {"causal": {"is_causal": True}, "boolean": {"attn_mask": bias > 0}, "additive": {"attn_mask": bias}}[kind]
    with native.entered():
        ours = tw.attention(q, k, v, scale=0.2, enable_gqa=True, **options)
    options = {name: value.double() if value is bias else value for name, value in options.items()}
    theirs = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), scale=0.2, enable_gqa=True, **options)
    results = [
        (y, *torch.autograd.grad(y.square().sum(), (q, k, v, bias), materialize_grads=True)) for y in (ours, theirs)
    ]
    torch.testing.assert_close(*results, check_dtype=False, atol=2e-5, rtol=1e-4)


sides = st.none() | st.integers(0, 150)


@settings(max_examples=40)
@given(
    heads=st.sampled_from([(1, 1), (3, 1), (4, 2)]),
    lengths=st.tuples(st.integers(1, 4) | st.integers(5, 150), st.integers(8, 300)),
    widths=st.tuples(st.integers(4, 80), st.integers(1, 80)),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    options=st.fixed_dictionaries(
        {"is_causal": st.booleans(), "return_lse": st.just(True)},
        optional={
            "window": st.tuples(sides, sides),
            "causal_align": st.just("bottom_right"),
            "softcap": st.just(4.0),
            "dropout_p": st.just(0.25),
            "alibi_slopes": st.just(lambda make: make.rand(make.tensors[0].shape[1], dtype=torch.float32, grad=False)),
        },
    ),
    masked=st.booleans(),
)
def test_any_mix_of_options_on_the_cpu(heads, lengths, widths, dtype, options, masked):
    if masked:
        options = {**options, "attn_mask": lambda make: make.noise(2, 1, *lengths) > -0.5}
    CPU.check("attention", cases.dense(2, heads, lengths, *widths, **options), dtype, adapter=cases.seeded)


@pytest.mark.parametrize("where", TRITON, ids=str)
@settings(max_examples=6)
@given(
    lengths=st.tuples(st.integers(9, 100), st.integers(8, 200)),
    window=st.tuples(sides, sides),
    align=st.sampled_from(["top_left", "bottom_right"]),
)
def test_any_band_in_triton(where, lengths, window, align):
    arguments = cases.dense(1, (2, 1), lengths, 64, window=window, causal_align=align, return_lse=True)
    where.check("attention", arguments, torch.bfloat16)


@pytest.mark.parametrize("where", TRITON, ids=str)
def test_a_masks_extent_hides_nothing_visible(where, monkeypatch):
    monkeypatch.setattr("tilewright._ops.attention.gpu_portable._FEWEST_SKIPPED", 0)

    def mask(make):
        visible = torch.zeros(2, 40, 100, dtype=torch.bool, device=where.device)
        visible[0, :33, 63:65] = visible[1, 31:, 95:] = True
        return visible

    where.check("attention", cases.dense(1, (2, 1), (40, 100), 32, attn_mask=mask), torch.float16)


def test_blocks_that_a_mask_hides_are_never_read(native):
    q, k, v = operands(native.device, (1, 2, 256, 32), (1, 1, 768, 32), (1, 1, 768, 32), dtype=torch.float16)
    visible = (torch.arange(768, device=native.device) >= 384).expand(256, 768)
    with native.entered():
        out = tw.attention(q, k, v.where(visible[0, :, None], math.nan), visible)
    torch.testing.assert_close(
        out, F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True), atol=2e-3, rtol=0
    )
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), (q, k)))


def test_a_row_masked_with_the_lowest_float_is_an_even_mean(place):
    def mask(make):
        bias = make.noise(18, 37)
        bias[2] = bias[:, 30:] = torch.finfo(torch.float32).min
        return make.tensor(bias)

    arguments = cases.dense(1, (1, 1), (18, 37), 32, attn_mask=mask, causal_align="top_left")
    place.check("attention", arguments)
    (q, k, v), options = arguments(Inputs(torch.float32, place.device))
    torch.testing.assert_close(tw.attention(q, k, v, **options)[0, 0, 2], v[0, 0].mean(0))


def test_large_scores_do_not_overflow(place):
    place.check("attention", cases.dense(1, (2, 1), (20, 40), 64, scale=3.0), torch.bfloat16)


def test_nan_reaches_only_its_own_row(place):
    q, k = (torch.randn(1, 1, 20, 64, device=place.device, dtype=torch.bfloat16) for _ in "qk")
    q[0, 0, 7, 3] = math.nan
    for rows in (q, q[:, :, :8]):
        out, lse = tw.attention(rows, k, k, return_lse=True)
        assert out[0, 0].isnan().all(1).nonzero().tolist() == lse[0, 0].isnan().nonzero().tolist() == [[7]]


def test_dropout_drops_its_share_independently(native):
    q = torch.zeros(2, 2, 128, 32, device=native.device)
    identity = torch.eye(32, device=native.device).expand(2, 2, 32, 32)
    with native.entered():
        first, second = (tw.attention(q, q[:, :, :32], identity, dropout_p=0.25) for _ in range(2))
        assert not tw.attention(q, q[:, :, :32], identity, dropout_p=1.0).any()
    torch.testing.assert_close(first.unique().tolist(), [0.0, 1 / 32 / 0.75])
    kept = (first != 0).float()
    assert abs(kept.mean() - 0.75) < 0.015
    for other in (*(kept.roll(1, axis) for axis in range(4)), (second != 0).float()):
        assert abs((kept * other).mean() - 0.75**2) < 0.025


def test_outputs_and_gradients_keep_a_transposed_layout(native):
    q, k, v = (x.transpose(1, 2) for x in operands(native.device, (2, 21, 4, 64), (2, 21, 2, 64), (2, 21, 2, 64)))
    out = tw.attention(q, k, v, is_causal=True)
    assert all(x.transpose(1, 2).is_contiguous() for x in (out, *torch.autograd.grad(out.sum(), (q, k, v))))


def test_autocast(native):
    q, k, v = operands(native.device, *[(1, 2, 21, 64)] * 3)
    with torch.autocast(native.device, torch.bfloat16):
        out, lse = tw.attention(q, k, v.bfloat16(), return_lse=True)
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(out, tw.attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), return_lse=True)[0])
    assert torch.autograd.grad(out.sum(), q)[0].dtype == torch.float32


@pytest.mark.parametrize("lengths", [(300, 300), (2, 900)])
def test_bits_do_not_depend_on_the_thread_count(lengths, two_threads):
    q, k, v = operands("cpu", (1, 3, lengths[0], 40), *[(1, 1, lengths[1], 40)] * 2, dtype=torch.bfloat16)
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        out, lse = tw.attention(q, k, v, window=(200, 0), causal_align="bottom_right", return_lse=True)
        results.append((out, lse, *torch.autograd.grad(out, (q, k, v), q)))
    assert all(torch.equal(a, b) for other in results[1:] for a, b in zip(results[0], other, strict=True))


def test_more_batches_than_a_grid_axis_holds(native):
    batch, heads, width = (65536, 8, 64) if native.device == "cuda" else (65537, 1, 4)
    q = torch.randn(batch, heads, 4, width, device=native.device, dtype=torch.bfloat16, requires_grad=True)
    with native.entered():
        out, last = tw.attention(q, q, q), tw.attention(*[q[-2:]] * 3)
    assert torch.equal(out[-2:], last)
    assert torch.equal(*(torch.autograd.grad(y.sum(), q)[0][-2:] for y in (out, last)))


def test_saves_nothing_quadratic(native):
    q, saved = operands(native.device, (1, 1, 512, 64))[0], []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x),
        native.entered(),
    ):
        tw.attention(q, q, q, is_causal=True)
    assert max(saved) == q.numel()


def test_the_vendor_refuses_what_it_lacks():
    q = torch.randn(1, 2, 5, 8)
    with tw.use_backend("vendor"):
        assert torch.equal(
            tw.attention(q, q, q, is_causal=True), F.scaled_dot_product_attention(q, q, q, is_causal=True)
        )
        with pytest.raises(ValueError, match="softcap"):
            tw.attention(q, q, q, softcap=5.0)
        with pytest.raises(ValueError, match="bottom_right"):
            tw.attention(q[:, :, :2], q, q, is_causal=True, causal_align="bottom_right")


def test_one_compilation_serves_every_length():
    torch.compiler.reset()
    compiled = torch.compile(tw.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for i, length in enumerate((9, 33, 200)):
        q, k, mask = torch.randn(2, 4, length, 16), torch.randn(2, 2, length + 1, 16), torch.randn(length, length + 1)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            out = compiled(q, k, k, mask, window=(5, None), return_lse=True)
        torch.testing.assert_close(out, tw.attention(q, k, k, mask, window=(5, None), return_lse=True))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(4, 5, 8)}, ValueError, r"q must have shape \(B, H, S, D\)"),
        ({"k": torch.ones(2, 2, 6, 9)}, ValueError, "k must have q's head size, 8"),
        ({"v": torch.ones(2, 2, 7, 8)}, ValueError, r"v must have shape \(2, 2, 6, 8\)"),
        ({"k": torch.ones(2, 3, 6, 8), "v": torch.ones(2, 3, 6, 8)}, ValueError, "must divide q's, 4; got 3"),
        ({"k": torch.ones(2, 0, 6, 8), "v": torch.ones(2, 0, 6, 8)}, ValueError, "must divide q's, 4; got 0"),
        ({"k": torch.ones(3, 2, 6, 8), "v": torch.ones(3, 2, 6, 8)}, ValueError, "batch size, 2"),
        ({"v": torch.ones(2, 2, 6, 8).half()}, TypeError, "v must have dtype torch.float32"),
        ({"k": torch.ones(2, 2, 6, 8, device="meta")}, ValueError, "k must be on cpu"),
        ({"attn_mask": torch.ones(5, 7)}, ValueError, r"attn_mask must broadcast to \(2, 4, 5, 6\)"),
        ({"attn_mask": torch.ones(5, 6).int()}, TypeError, "attn_mask must be a boolean or floating"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p"),
        ({"is_causal": 0.1}, TypeError, "is_causal"),
        ({"window": 4}, TypeError, "window must be a pair"),
        ({"window": (-1, 0)}, ValueError, "window"),
        ({"softcap": 0.0}, ValueError, "softcap"),
        ({"scale": math.nan}, ValueError, "scale"),
        ({"alibi_slopes": torch.ones(2)}, ValueError, r"alibi_slopes must have shape \(4,\) or \(2, 4\)"),
        ({"causal_align": "bottom"}, ValueError, "causal_align"),
    ],
)
def test_bad_input(change, error, message):
    arguments = {"q": torch.ones(2, 4, 5, 8), "k": torch.ones(2, 2, 6, 8), "v": torch.ones(2, 2, 6, 8)}
    with pytest.raises(error, match=f"^attention: .*{message}"):
        tw.attention(**arguments | change)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_default_on_a_gpu_is_accurate_compiles_and_can_be_deterministic(dtype):
    arguments = cases.dense(2, (4, 2), (200, 200), 128, is_causal=True)
    assert not check_case(OPS["attention"], Case("default", arguments), dtype, "cuda", None).failures
    args, options = arguments(Inputs(dtype, "cuda", grad=False))
    compiled = torch.compile(tw.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*args, **options), tw.attention(*args, **options))
    torch.use_deterministic_algorithms(True)
    try:
        assert tw.explain(tw.attention, *args, **options).backend == "triton"
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("lengths", [(1, 25), (3, 2), (1, 130)])
def test_few_queries_or_keys_are_accurate_on_every_seed(place, lengths, dtype):
    options = {
        "alibi_slopes": lambda make: make.rand(1, dtype=torch.float32, grad=False),
        "attn_mask": lambda make: make.tensor(make.noise(2, 1, *lengths) > -0.5, dtype=torch.bool),
    }
    for seed in range(2 if place.name == "interpreter" else 40):
        place.check("attention", cases.dense(2, (1, 1), lengths, 4, 27, return_lse=True, **options), dtype, seed=seed)


@pytest.mark.parametrize("mask", [None, torch.bool, torch.float32])
@pytest.mark.parametrize("queries", [2, 40])
def test_scores_that_are_all_minus_infinity_are_not_taken_for_a_blind_row(place, queries, mask):
    q, k, v = (x.detach() for x in operands(place.device, *[(1, 1, queries, 16)] * 3))
    q[0, 0, :2, 0], k[..., 0] = math.inf, -1.0
    if mask is not None:
        visible = (torch.arange(queries, device=place.device) != 1)[:, None].expand(-1, queries)
        mask = visible if mask is torch.bool else torch.where(visible, 0.0, -math.inf)
    out = tw.attention(q, k, v, mask, is_causal=True)[0, 0]
    assert out[0].isnan().all()
    assert out[1].isnan().all() if mask is None else not out[1].any()
    assert out[2:].isfinite().all()


@pytest.mark.parametrize("batches", [(3, 1, 1), (1, 3, 3), (3, 3, 1)])
def test_a_batch_of_one_broadcasts_as_in_sdpa(place, batches):
    leaves = operands(place.device, *((batch, 2, 9, 16) for batch in batches))
    ours = tw.attention(*leaves, is_causal=True)
    exact = F.scaled_dot_product_attention(*(x.double() for x in leaves), is_causal=True)
    torch.testing.assert_close(ours, exact.float())
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), leaves) for out in (ours, exact)))


def test_flops_are_counted_as_for_fused_sdpa(native):
    from torch.utils import flop_counter

    def counted(function, *args):
        with flop_counter.FlopCounterMode(display=False) as counter:
            out = function(*args)
            if out.requires_grad:
                out.sum().backward()
        return counter.get_total_flops()

    shapes = (2, 4, 9, 16), (2, 4, 11, 16), (2, 4, 11, 24)
    forward = flop_counter.sdpa_flop_count(*shapes)
    both = forward + flop_counter.sdpa_backward_flop_count((2, 4, 9, 24), *shapes)
    q, k, v = operands(native.device, *shapes)
    assert counted(tw.attention, q, k, v) == both

    def bounds(length):
        return torch.tensor([0, length, 2 * length], device=native.device)

    packed = [x.detach().transpose(1, 2) for x in (q, k, v)]
    flat = [x.flatten(0, 1).requires_grad_() for x in packed]
    assert counted(tw.attention_varlen, *flat, bounds(9), bounds(11), 9, 11) == both
    table, lengths = torch.arange(2, device=native.device)[:, None], bounds(11).diff()
    assert counted(tw.paged_attention, packed[0][:, 0], *packed[1:], table, lengths) == forward // 9
