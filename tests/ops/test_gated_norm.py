import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from places import TRITON

import tilewright as tw
from tilewright._testing.suite import FLOATS, call


@given(
    tokens=st.integers(0, 9),
    heads=st.integers(1, 4),
    width=st.integers(2, 140),
    skip=st.sampled_from([0, 3, 8]),
    dtype=st.sampled_from(FLOATS),
)
def test_any_shape_and_slice(place, tokens, heads, width, skip, dtype):
    def arguments(make):
        x = make.randn(heads, tokens, width).transpose(0, 1)
        gate = make.randn(tokens, skip + heads * width, scale=3.0)[:, skip:].unflatten(1, (heads, width))
        return call(x, gate, make.randn(width), 0.1)

    place.check("gated_rms_norm", arguments, dtype)


def test_the_gate_comes_after_the_norm(place):
    x, gate, weight = (torch.randn(shape, device=place.device) for shape in ((5, 128), (5, 128), (128,)))
    expected = F.rms_norm(x.double(), (128,), weight.double(), 1e-6) * F.silu(gate.double())
    torch.testing.assert_close(tw.gated_rms_norm(x, gate, weight), expected.float())


def test_wide_rows_that_share_a_program(place):
    place.check("gated_rms_norm", lambda make: call(make.randn(11, 8200), make.randn(11, 8200), make.randn(8200)))


def test_a_rows_bits_do_not_depend_on_the_batch(place):
    x, projected = torch.randn(7, 3, 128, device=place.device), torch.randn(7, 5, 128, device=place.device)
    assert torch.equal(tw.gated_rms_norm(x, projected[:, 2:])[5, 1], tw.gated_rms_norm(x[5, 1], projected[5, 3]))


def test_the_bits_do_not_depend_on_the_thread_count(two_threads):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((999, 128), (999, 128), (128,))]
    expected = torch.autograd.grad(tw.gated_rms_norm(*inputs), inputs, dy := torch.randn(999, 128))
    torch.set_num_threads(1)
    torch.testing.assert_close(torch.autograd.grad(tw.gated_rms_norm(*inputs), inputs, dy), expected, rtol=0, atol=0)


@pytest.mark.parametrize("place", TRITON, ids=str)
def test_a_slice_of_a_projection_is_not_copied(place):
    x, projected = torch.randn(2, 7, 3, 128, device=place.device), torch.randn(2, 7, 520, device=place.device)
    gate = projected[..., 136:].unflatten(2, (3, 128))
    with place.entered(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = tw.gated_rms_norm(x, gate)
    assert "aten::clone" not in {event.name for event in profile.events()}
    torch.testing.assert_close(y, F.rms_norm(x, (128,), None, 1e-6) * F.silu(gate))


def test_bad_input():
    x = torch.ones(2, 8)
    with pytest.raises(ValueError, match=r"gated_rms_norm: gate must have shape \(2, 8\); got \(8,\)"):
        tw.gated_rms_norm(x, x[0])
    with pytest.raises(TypeError, match=r"gated_rms_norm: gate must be a float32.*got NoneType"):
        tw.gated_rms_norm(x, None)
    with pytest.raises(ValueError, match=r"gated_rms_norm: weight must have shape \(8,\); got \(2, 8\)"):
        tw.gated_rms_norm(x, x, x)
    with pytest.raises(ValueError, match=r"gated_rms_norm: eps must be between 0\.0 and inf; got -1\.0"):
        tw.gated_rms_norm(x, x, None, -1)
