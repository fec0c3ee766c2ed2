import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from places import Place

import tilewright as tw
from tilewright._ops.attention import cases

CPU = Place("cpu", "cpu", "cpu")


def results(function, *leaves, **options):
    """The output, the LSE, and the gradients of a loss on both."""
    out, lse = function(*leaves[:3], sinks=leaves[3] if len(leaves) > 3 else None, return_lse=True, **options)
    return out, lse, *torch.autograd.grad(out.square().sum() + lse.nan_to_num(neginf=0).sum(), leaves)


def leaves_of(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def test_one_key_and_a_sink_share_the_weight(place):
    q = torch.zeros(1, 1, 1, 1, device=place.device)
    v, sinks = torch.ones_like(q).requires_grad_(), q.new_zeros(1).requires_grad_()
    out, lse = tw.attention(q, q, v, sinks=sinks, return_lse=True)
    found = [x.item() for x in (out, lse, *torch.autograd.grad(out, (v, sinks)))]
    assert found == pytest.approx([0.5, math.log(2), 0.5, -0.25])


def test_the_reference_takes_a_sink_for_a_key_with_no_value():
    q, k, v, sinks = leaves_of("cpu", (2, 4, 9, 5), (2, 2, 6, 5), (2, 2, 6, 3), (4,), dtype=torch.float64)
    visible = torch.rand(9, 6) > 0.5
    visible[3] = False
    bias = torch.cat([torch.where(visible, 0.0, -math.inf).expand(4, 9, 6), sinks.view(4, 1, 1).expand(4, 9, 1)], -1)
    longer = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
    outs = (
        tw.attention(q, k, v, visible, sinks=sinks),
        F.scaled_dot_product_attention(q, *longer, bias, enable_gqa=True),
    )
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.square().sum(), (q, k, v, sinks))) for out in outs))


@settings(max_examples=30)
@given(
    heads=st.sampled_from([(3, 1), (4, 2)]),
    lengths=st.tuples(st.integers(1, 4) | st.integers(5, 150), st.integers(8, 300)),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    sinks_dtype=st.sampled_from([None, torch.float32]),
    options=st.fixed_dictionaries(
        {"is_causal": st.booleans(), "return_lse": st.booleans()},
        optional={
            "window": st.tuples(st.integers(0, 150), st.none()),
            "causal_align": st.just("bottom_right"),
            "softcap": st.just(4.0),
            "dropout_p": st.just(0.25),
        },
    ),
    masked=st.booleans(),
)
def test_any_mix_of_options_on_the_cpu(heads, lengths, dtype, sinks_dtype, options, masked):
    options = {**options, "sinks": cases.sinks(heads[0], sinks_dtype)}
    if masked:
        options["attn_mask"] = lambda make: make.noise(2, 1, *lengths) > -0.5
    CPU.check("attention", cases.dense(2, heads, lengths, 24, **options), dtype, adapter=cases.seeded)


def test_sinks_of_minus_infinity_change_no_bit(place):
    leaves = leaves_of(place.device, (1, 2, 20, 64), *[(1, 1, 12, 64)] * 2, dtype=torch.bfloat16)
    sinks = torch.full((2,), -math.inf, device=place.device, requires_grad=True)
    options = {"is_causal": True, "causal_align": "bottom_right"}
    *found, dsinks = results(tw.attention, *leaves, sinks, **options)
    assert all(map(torch.equal, found, results(tw.attention, *leaves, **options)))
    assert dsinks.tolist() == [0, 0]


def test_huge_strided_and_nan_sinks_stay_in_their_heads(place):
    leaves = leaves_of(place.device, (1, 4, 20, 32), *[(1, 4, 12, 32)] * 2)
    sinks = torch.tensor([[1e30, 0], [-1e30, 0], [math.nan, 0], [200, 0]], device=place.device)[:, 0].requires_grad_()
    found = results(tw.attention, *leaves, sinks)
    with tw.use_backend("reference"):
        exact = results(tw.attention, *leaves, sinks)
    torch.testing.assert_close(found, exact, equal_nan=True, atol=1e-5, rtol=1e-4)
    assert found[-1].isnan().tolist() == [False, False, True, False]


def test_a_row_masked_with_the_lowest_float_shares_with_as_low_a_sink(place):
    lowest = torch.finfo(torch.float32).min
    q, k, v = leaves_of(place.device, *[(1, 1, 3, 32)] * 3)
    sinks = torch.full((1,), lowest, device=place.device, requires_grad=True)
    out = tw.attention(q, k, v, q.new_full((3, 3), lowest), sinks=sinks)
    torch.testing.assert_close(out, v.sum(2, keepdim=True).expand_as(out) / 4)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), sinks)[0][0], -out.sum() / 4)


def test_tokens_in_no_sequence_have_no_sink(place):
    q, k, v, sinks = leaves_of(place.device, *[(9, 2, 16)] * 3, (2,))
    cu_q, cu_k = torch.tensor([[1, 4, 7], [0, 9, 9]], device=place.device)
    _, lse = tw.attention_varlen(q, k, v, cu_q, cu_k, 3, 9, sinks=sinks, return_lse=True)
    assert (lse[[0, 7, 8]] == -math.inf).all()
    torch.testing.assert_close(lse[4:7], sinks.expand(3, 2))
    weights = torch.ones_like(lse).index_fill(0, torch.arange(1, 4, device=place.device), 0)
    assert torch.autograd.grad(lse, sinks, weights)[0].tolist() == pytest.approx([3, 3])


def test_compiled_and_repeated_calls_give_the_same_bits(native):
    torch.compiler.reset()
    compiled = torch.compile(tw.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    q, k, v, sinks = leaves_of(native.device, (2, 4, 33, 16), *[(2, 2, 33, 16)] * 2, (4,))
    for _ in range(12):
        sinks.detach().normal_()
        pair = [results(function, q, k, v, sinks, window=(5, 0)) for function in (compiled, tw.attention)]
        assert all(map(torch.equal, *pair))


def test_the_gradient_does_not_depend_on_the_thread_count(two_threads):
    leaves = leaves_of("cpu", (1, 3, 300, 40), *[(1, 1, 300, 40)] * 2, (3,))
    found = []
    for threads in (1, 5):
        torch.set_num_threads(threads)
        found.append(results(tw.attention, *leaves))
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize(
    ("sinks", "error", "message"),
    [
        (torch.ones(2), ValueError, r"sinks must have shape \(4,\)"),
        (torch.ones(1, 4), ValueError, r"sinks must have shape \(4,\)"),
        (torch.ones(4, dtype=torch.int64), TypeError, "sinks must"),
        ([0.0] * 4, TypeError, "sinks must"),
        (torch.ones(4, device="meta"), ValueError, "sinks must be on cpu"),
    ],
)
def test_bad_sinks_are_refused(sinks, error, message):
    x, bounds = torch.ones(1, 4, 4, 8), torch.tensor([0, 4])
    calls = {
        tw.attention: (x, x, x),
        tw.attention_varlen: (x[0], x[0], x[0], bounds, bounds, 4, 4),
        tw.paged_attention: (x[:, 0], x, x, bounds[None, :1], bounds[1:]),
    }
    for function, arguments in calls.items():
        with pytest.raises(error, match=f"^{function.__name__}: {message}"):
            function(*arguments, sinks=sinks)


def test_calls_that_cannot_serve_sinks_say_so():
    x, sinks = torch.ones(1, 4, 4, 8), torch.ones(4, requires_grad=True)
    with pytest.raises(ValueError, match="no backward"):
        tw.paged_attention(x[:, 0], x, x, torch.tensor([[0]]), torch.tensor([4]), sinks=sinks)
    with tw.use_backend("vendor"), pytest.raises(ValueError, match="it has no sinks"):
        tw.attention(x, x, x, sinks=sinks)
