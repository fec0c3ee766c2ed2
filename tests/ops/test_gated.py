import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tilewright._testing.suite import FLOATS, call

ACTIVATIONS = {
    "silu_and_mul": F.silu,
    "gelu_and_mul": F.gelu,
    "gelu_tanh_and_mul": lambda x: F.gelu(x, approximate="tanh"),
}


@given(
    op=st.sampled_from(list(ACTIVATIONS)),
    rows=st.integers(0, 40),
    width=st.integers(1, 90),
    skip=st.integers(0, 2),
    dtype=st.sampled_from(FLOATS),
)
def test_any_packed_shape_and_offset(place, op, rows, width, skip, dtype):
    place.check(op, lambda make: call(make.randn(rows, 2 * width + skip, scale=3.0)[:, skip:]), dtype)


@pytest.mark.parametrize("op", ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-3), (torch.bfloat16, 8e-3)])
def test_every_16_bit_gate(place, op, dtype, tolerance):
    gate = torch.arange(-(2**15), 2**15, device=place.device).short().view(dtype)
    gate = gate[gate.isfinite()]
    result, expected = getattr(tw, op)(gate, torch.ones_like(gate)), ACTIVATIONS[op](gate.double())
    torch.testing.assert_close(result.double(), expected, rtol=tolerance, atol=1e-6)


def test_tanh_does_not_overflow_and_nan_is_kept(place):
    gate = torch.tensor([11.0, 40.0, float("nan")], device=place.device)
    torch.testing.assert_close(
        tw.gelu_tanh_and_mul(gate, torch.ones_like(gate)), gate, equal_nan=True, rtol=2e-7, atol=0
    )


def test_a_rows_bits_do_not_depend_on_the_batch(place):
    packed = torch.randn(9, 2 * 37, device=place.device)
    assert torch.equal(tw.silu_and_mul(packed)[5], tw.silu_and_mul(packed[5, :37], packed[5, 37:]))


def test_out_may_be_the_gate_or_half_of_the_input(place):
    packed = torch.randn(4, 64, device=place.device)
    gate, up = packed[:, :32].clone(), packed[:, 32:].clone()
    expected = F.silu(gate) * up
    assert tw.silu_and_mul(gate, up, out=gate) is gate
    tw.silu_and_mul(packed, out=packed[:, 32:])
    torch.testing.assert_close((gate, packed[:, 32:]), (expected, expected))


def test_bad_input():
    with pytest.raises(ValueError, match=r"silu_and_mul: .*even.*got 7"):
        tw.silu_and_mul(torch.ones(2, 7))
    with pytest.raises(ValueError, match=r"gelu_and_mul: up must have shape \(2, 8\); got \(8,\)"):
        tw.gelu_and_mul(torch.ones(2, 8), torch.ones(8))
    with pytest.raises(ValueError, match=r"out must have shape \(2, 4\)"):
        tw.silu_and_mul(torch.ones(2, 8), out=torch.ones(2, 8))
