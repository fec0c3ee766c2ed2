import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.cohere.modeling_cohere import apply_rotary_pos_emb as cohere_rope
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb as llama_rope

import tilewright as tw
from tilewright._testing.suite import FLOATS, call


def inputs(device="cpu"):
    angles = torch.randn(2, 5, 32, device=device)
    return torch.randn(2, 4, 5, 32, device=device), torch.randn(2, 2, 5, 32, device=device), angles.cos(), angles.sin()


@pytest.mark.parametrize(("interleaved", "stock"), [(False, llama_rope), (True, cohere_rope)])
def test_matches_transformers(place, interleaved, stock):
    arguments = inputs(place.device)
    torch.testing.assert_close(tw.rope(*arguments, interleaved=interleaved), stock(*arguments))


@given(
    shape=st.tuples(st.integers(1, 2), st.integers(0, 3), st.integers(1, 3)),
    pairs=st.integers(0, 20),
    rest=st.integers(0, 5),
    interleaved=st.booleans(),
    dtype=st.sampled_from(FLOATS),
)
def test_any_shape(place, shape, pairs, rest, interleaved, dtype):
    def arguments(make):
        batch, _, length = shape
        q, k = make.randn(*shape, 2 * pairs + rest), make.randn(batch, 1, length, 2 * pairs + rest)
        cos, sin = (make.rand(batch, length, 2 * pairs, grad=False) for _ in range(2))
        return call(q, k, cos, sin, interleaved=interleaved)

    place.check("rope", arguments, dtype)


def test_layout_is_kept_and_one_result_may_go_unused(place):
    _, k, cos, sin = inputs(place.device)
    q = torch.randn(2, 5, 4, 32, device=place.device).transpose(1, 2).requires_grad_()
    rotated = tw.rope(q, k.requires_grad_(), cos, sin)[0]
    assert rotated.stride() == q.stride()
    expected = llama_rope(q, k, cos, sin)[0]
    torch.testing.assert_close(torch.autograd.grad(rotated.sum(), q), torch.autograd.grad(expected.sum(), q))


def test_learned_tables_get_their_gradient_from_the_reference():
    q, k, cos, sin = inputs()
    seen = tw.explain(tw.rope, q, k, cos.requires_grad_(), sin)
    assert (seen.backend, seen.calls[0].reason) == ("reference", "cos or sin needs a gradient")
    torch.testing.assert_close(torch.autograd.grad(seen.result[0].sum(), cos)[0], q.sum(1))


def test_bad_input():
    q, k, cos, sin = inputs()
    for message, arguments in {
        "q must have shape": (q[0], k, cos, sin),
        "k must have shape": (q, k[:, :, :4], cos, sin),
        "sin must have shape": (q, k, cos, sin[:1]),
        "an even number": (q, k, cos[..., :7], sin[..., :7]),
        "up to 16": (q[..., :16], k[..., :16], cos, sin),
    }.items():
        with pytest.raises(ValueError, match=f"rope: .*{message}"):
            tw.rope(*arguments)
