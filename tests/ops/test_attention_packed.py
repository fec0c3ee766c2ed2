"""attention_varlen and paged_attention."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from places import GPUS, TRITON, Place

import tilewright as tw
from tilewright._ops.attention import cases
from tilewright._testing.suite import Inputs

CPU = Place("cpu", "cpu", "cpu")
OPTIONS = {"is_causal": True, "window": (6, None), "softcap": 2.0, "return_lse": True}


def alone(q, k, v, **options):
    """`attention` on one sequence of (tokens, H, D)."""
    results = tw.attention(*(x.transpose(0, 1)[None] for x in (q, k, v)), causal_align="bottom_right", **options)
    return [x[0].transpose(0, 1) for x in results]


def test_the_packed_reference_is_attention_on_each_sequence():
    arguments, _ = cases.packed((5, 0, 12, 3), (4, 2), 8, (9, 2, 12, 0))(Inputs(torch.float64, "cpu"))
    (q, k, v, cu_q, cu_k), slopes = arguments[:5], torch.rand(4, 4).double()
    out, lse = tw.attention_varlen(*arguments, alibi_slopes=slopes, **OPTIONS)
    for i in range(4):
        queries, keys = slice(*cu_q[i : i + 2]), slice(*cu_k[i : i + 2])
        expected = alone(q[queries], k[keys], v[keys], alibi_slopes=slopes[i], **OPTIONS)
        torch.testing.assert_close([out[queries], lse[queries]], expected)


def test_the_paged_reference_is_attention_on_each_request():
    arguments, chunks = cases.paged((11, 4, 20), 3, (4, 2), 8, (3, 4, 1))(Inputs(torch.float64, "cpu"))
    (q, k, v, table, lengths), slopes = arguments, torch.rand(3, 4).double()
    out, lse = tw.paged_attention(*arguments, alibi_slopes=slopes, **chunks, **OPTIONS)
    for i, (start, end) in enumerate(itertools.pairwise(chunks["cu_seqlens_q"])):
        cached = (torch.stack([x[table[i, key // 3], key % 3] for key in range(lengths[i])]) for x in (k, v))
        expected = alone(q[start:end], *cached, alibi_slopes=slopes[i], **OPTIONS)
        torch.testing.assert_close([out[start:end], lse[start:end]], expected)


@given(
    lengths=st.lists(st.tuples(st.integers(0, 70), st.integers(0, 130)), max_size=4),
    causal=st.booleans(),
    padding=st.integers(0, 3),
)
def test_any_packing_on_the_cpu(lengths, causal, padding):
    q_lengths, k_lengths = zip((20, 30), *lengths, strict=True)
    arguments = cases.packed(q_lengths, (4, 2), 24, k_lengths, padding, is_causal=causal, return_lse=True)
    CPU.check("attention_varlen", arguments, torch.float16)


@given(
    lengths=st.lists(st.tuples(st.integers(1, 12), st.integers(0, 600)), min_size=1, max_size=3),
    page_size=st.integers(1, 40),
    chunked=st.booleans(),
    left=st.none() | st.integers(0, 300),
)
def test_any_paging_on_the_cpu(lengths, page_size, chunked, left):
    q_lens, kv_lens = zip(*lengths, strict=True)
    arguments = cases.paged(kv_lens, page_size, (4, 2), 20, q_lens if chunked else None, window=(left, None))
    CPU.check("paged_attention", arguments, torch.float16)


def test_tokens_in_no_sequence_give_zeros_whatever_they_hold(place):
    x = torch.randn(3, 26, 2, 64, device=place.device, dtype=torch.bfloat16)
    x[:, :1] = x[:, 24:] = math.nan
    bounds = torch.tensor([1, 10, 24], device=place.device)
    out, lse = tw.attention_varlen(*x.requires_grad_(), bounds, bounds, 14, 14, return_lse=True)
    (grad,), unused = torch.autograd.grad(out, x, torch.ones_like(out)), [0, 24, 25]
    assert out[1:24].abs().amax(2).gt(0).all() and grad.isfinite().all()
    assert not out[unused].any() and not grad[:, unused].any()
    assert lse[unused].eq(-math.inf).all()


def decoding(device, dtype=torch.bfloat16):
    return cases.paged((37, 1, 80), 16, (4, 2), 64)(Inputs(dtype, device))[0]


def test_stale_slots_and_a_heads_first_cache(place):
    q, k, v, table, lengths = decoding(place.device)
    expected = tw.paged_attention(q, k, v, table, lengths)
    stale = torch.ones(k.shape[:2], dtype=torch.bool, device=place.device)
    for request, length in enumerate(lengths.tolist()):
        key = torch.arange(length, device=place.device)
        stale[table[request, key // 16], key % 16] = False
    both = torch.stack([k, v], 1).masked_fill(stale[:, None, :, None, None], math.nan).transpose(2, 3).contiguous()
    assert torch.equal(tw.paged_attention(q, *both.transpose(2, 3).unbind(1), table, lengths), expected)


BAD_PAGES = [(3, (2, 1), 15, r"page_table\[2, 1\]"), (3, (2, 4), -1, r"page_table\[2, 4\]")]
BAD_PAGES += [(4, 2, 81, r"kv_lens\[2\]"), (4, 2, -1, r"kv_lens\[2\]")]
BAD_BOUNDS = [
    ([0, 30, 20], IndexError),
    ([0, 20, 41], IndexError),
    ([-1, 20, 40], IndexError),
    ([0, 5, 40], ValueError),
]
RAISING = [CPU, Place("reference", "cpu", "reference"), *GPUS]


@pytest.mark.parametrize("where", RAISING, ids=str)
@pytest.mark.parametrize(("argument", "position", "value", "message"), BAD_PAGES)
def test_a_bad_page_or_length_raises(where, argument, position, value, message, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DEBUG", "1")
    arguments = decoding(where.device)
    arguments[argument][position] = value
    with where.entered(), pytest.raises(IndexError, match=f"^paged_attention: {message} .*got {value}"):
        tw.paged_attention(*arguments)


@pytest.mark.parametrize("where", TRITON, ids=str)
@pytest.mark.parametrize(("argument", "position", "value", "message"), BAD_PAGES)
def test_a_bad_page_or_length_gives_nan_in_triton(where, argument, position, value, message):
    arguments = decoding(where.device)
    arguments[argument][position] = value
    with where.entered():
        out = tw.paged_attention(*arguments)
    assert out[2].isnan().all() and out[:2].isfinite().all()


@pytest.mark.parametrize("where", RAISING, ids=str)
@pytest.mark.parametrize(("bounds", "error"), BAD_BOUNDS)
def test_bad_boundaries_raise(where, bounds, error, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DEBUG", "1")
    x, good, bad = (torch.as_tensor(t, device=where.device) for t in (torch.ones(40, 2, 64), [0, 20, 40], bounds))
    with where.entered(), pytest.raises(error, match=r"^attention_varlen: (cu_seqlens|max_seqlen)_k"):
        tw.attention_varlen(x, x, x, good, bad, 30, 30)


@pytest.mark.parametrize("where", TRITON, ids=str)
@pytest.mark.parametrize("bounds", [bounds for bounds, _ in BAD_BOUNDS])
def test_bad_boundaries_give_nan_in_triton(where, bounds):
    x = torch.ones(3, 2, 64, device=where.device, dtype=torch.bfloat16, requires_grad=True)
    k = torch.ones(40, 1, 64, device=where.device, dtype=torch.bfloat16)
    good, bad = (torch.tensor(t, device=where.device, dtype=torch.int32) for t in ([0, 1, 3], bounds))
    with where.entered():
        assert tw.attention_varlen(x, k, k, good, bad, 30, 30).isnan().all()


def test_bad_arguments():
    q, k, v, table, lengths = decoding("cpu")
    with pytest.raises(ValueError, match=r"page_table must have shape \(3, pages\)"):
        tw.paged_attention(q, k, v, table[:2], lengths)
    with pytest.raises(TypeError, match="kv_lens must be an integer tensor"):
        tw.paged_attention(q, k, v, table, lengths.float())
    with pytest.raises(ValueError, match="heads of k_cache must divide"):
        tw.paged_attention(q[:, :3], k, v, table, lengths)
    with pytest.raises(ValueError, match="no backward"):
        tw.paged_attention(q.clone().requires_grad_(), k, v, table, lengths)
    with pytest.raises(ValueError, match=r"cu_seqlens_k must have shape \(3,\)"):
        tw.attention_varlen(q, q, q, lengths, lengths[:2], 3, 3)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize(("q_dtype", "queries"), [(torch.float16, 1), (torch.bfloat16, 20), (torch.float32, 1)])
def test_every_float8_code_is_read_exactly(place, dtype, q_dtype, queries):
    v = torch.arange(256, dtype=torch.uint8, device=place.device).view(dtype).view(1, 2, 1, 128)
    q, k = torch.ones(1, 2, queries, 16, dtype=q_dtype, device=place.device), torch.ones(1, 2, 1, 16).to(v)
    out = tw.attention(q, k, v)
    torch.testing.assert_close(out, v.to(q_dtype).expand_as(out), rtol=0, atol=0, equal_nan=True)


def test_float8_keys_have_no_backward_and_share_the_values_dtype():
    q, k = torch.randn(3, 1, 16, requires_grad=True), torch.randn(3, 1, 16).to(torch.float8_e4m3fn)
    bounds = torch.tensor([0, 3])
    with pytest.raises(ValueError, match="float8 keys have no backward"):
        tw.attention(q[None], k[None], k[None])
    with pytest.raises(ValueError, match="float8 keys have no backward"):
        tw.attention_varlen(q, k, k, bounds, bounds, 3, 3)
    with pytest.raises(TypeError, match=r"v must have dtype torch\.float8_e4m3fn"):
        tw.attention(q[None], k[None], k[None].to(torch.float8_e5m2))


@pytest.mark.gpu
def test_a_long_prefill_on_float8_keys():
    q, k, v = torch.randn(3, 1, 16, 2048, 128, dtype=torch.bfloat16, device="cuda")
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    exact = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    torch.testing.assert_close(tw.attention(q, k, v, is_causal=True).double(), exact, rtol=1e-2, atol=1e-2)
