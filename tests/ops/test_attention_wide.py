"""Heads over 256, whose backward on a GPU stores its weights, and latent attention's keys of 192 with values of 128."""

import math
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from places import TRITON, Place

import tilewright as tw
from tilewright._ops.attention import cases
from tilewright._runtime import targets

CPU = Place("cpu", "cpu", "cpu")
on_triton = pytest.mark.parametrize("where", TRITON, ids=str)


@pytest.fixture
def small_store(monkeypatch):
    """A pass takes one block. What no kernel has written is NaN, and shows if one reads it."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        fresh = new_empty(*args, **kwargs)
        return fresh.fill_(math.nan) if fresh.is_floating_point() else fresh

    monkeypatch.setattr("tilewright._ops.attention.gpu_portable_backward.store_bytes", lambda q: 1)
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@settings(max_examples=12)
@given(
    lengths=st.tuples(st.integers(1, 3) | st.integers(4, 150), st.integers(8, 200)),
    widths=st.sampled_from([(512, 512), (192, 128), (257, 40), (24, 511)]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    causal=st.booleans(),
)
def test_on_the_cpu(lengths, widths, dtype, causal):
    arguments = cases.dense(1, (2, 1), lengths, *widths, is_causal=causal, causal_align="bottom_right")
    CPU.check("attention", arguments, dtype)


@on_triton
@pytest.mark.parametrize(
    ("heads", "lengths", "options"),
    [
        ((3, 1), (90, 400), {"window": (70, 5), "causal_align": "bottom_right"}),
        ((2, 2), (300, 70), {"is_causal": True, "causal_align": "bottom_right", "return_lse": True}),
        ((1, 1), (560, 560), {"window": (20, 0)}),
    ],
)
def test_any_band_in_several_passes(where, small_store, heads, lengths, options):
    where.check("attention", cases.dense(1, heads, lengths, 264, 16, **options), torch.bfloat16)


@on_triton
def test_packed_sequences_that_cross_passes(where, small_store):
    arguments = cases.packed((100, 0, 3, 70), (2, 1), 16, (140, 9, 0, 30), 3, 264, is_causal=True, sinks=cases.sinks(2))
    where.check("attention_varlen", arguments, torch.bfloat16)


def test_a_head_over_512_takes_the_reference_and_says_so():
    q = torch.randn(1, 1, 3, 520)
    seen = tw.explain(tw.attention, q, q, q)
    assert (seen.backend, "512" in seen.calls[0].reason) == ("reference", True)
    torch.testing.assert_close(seen.result, torch.nn.functional.scaled_dot_product_attention(q, q, q))


@on_triton
def test_dk_and_dv_in_a_launch_each(where, monkeypatch):
    monkeypatch.setattr("tilewright._ops.attention.gpu_portable_backward.stores_weights", lambda *arguments: False)
    with targets.use_target(targets.TARGETS["sm90"]) if where.device == "cpu" else nullcontext():
        where.check(
            "attention_varlen", cases.packed((140, 30), (2, 1), 136, None, 2, 16, is_causal=True), torch.bfloat16
        )


@pytest.mark.parametrize("head_dim", [128, 256, 512])
@pytest.mark.parametrize("queries", [2, 20])
def test_float32_sums_over_a_wide_head_are_accurate_on_every_seed(head_dim, queries):
    for seed in range(10):
        CPU.check("attention", cases.dense(1, (2, 1), (queries, 40), head_dim, return_lse=True), seed=seed)
