import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright._testing.suite import FLOATS, call


@settings(max_examples=8)
@given(rows=st.integers(0, 9), width=st.integers(2, 300), skip=st.integers(0, 3), dtype=st.sampled_from(FLOATS))
def test_any_shape_and_offset(place, rows, width, skip, dtype):
    def arguments(make):
        return call(make.randn(rows, width + skip)[:, skip:], make.randn(width), make.randn(width), 0.1)

    place.check("layer_norm", arguments, dtype)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-3), (torch.bfloat16, 1.6e-2)])
def test_each_element_is_close(place, dtype, tolerance):
    x, (weight, bias) = (torch.randn(rows, 768, device=place.device).to(dtype) for rows in (4, 2))
    expected = F.layer_norm(x.double(), (768,), weight.double(), bias.double())
    torch.testing.assert_close(tw.layer_norm(x, weight, bias).double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("width", [768, 20000])
@pytest.mark.parametrize("first", [100.0, 200.0], ids=["level", "outlier first"])
def test_variance_survives_a_large_mean(place, width, first):
    x = torch.randn(1, width, device=place.device) * 0.01 + 100
    x[0, 0] = first
    expected = F.layer_norm(x.double(), (width,), eps=0.0)
    torch.testing.assert_close(tw.layer_norm(x, eps=0.0).double(), expected, rtol=2e-6, atol=2e-5)


@pytest.mark.parametrize("width", [768, 20000, 131080])
def test_the_weights_gradient_survives_a_large_mean(place, width):
    x, dy = torch.randn(2, 2, width, device=place.device)
    x, weight = x * 0.01 + 100, torch.ones(width, device=place.device, requires_grad=True)
    tw.layer_norm(x, weight, eps=0.0).backward(dy)
    expected = (dy * F.layer_norm(x.double(), (width,), eps=0.0)).sum(0)
    torch.testing.assert_close(weight.grad.double(), expected, rtol=2e-6, atol=2e-5)


def test_a_constant_row_gives_the_bias(place):
    x, (weight, bias) = torch.full((2, 67), 1234.567, device=place.device), torch.randn(2, 67, device=place.device)
    assert torch.equal(tw.layer_norm(x, weight, bias), bias.expand(2, 67))


@pytest.mark.parametrize("width", [67, 1004, 20000])
def test_a_rows_bits_do_not_depend_on_the_batch(place, width):
    x = torch.randn(3, width, device=place.device)
    shifted = torch.cat([x.new_zeros(1), x[1]])[1:]
    assert torch.equal(tw.layer_norm(x)[1], tw.layer_norm(shifted))


@pytest.mark.parametrize("shape", [(300, 1000), (2, 200000)])
def test_bits_do_not_depend_on_the_thread_count(two_threads, shape):
    inputs = [torch.randn(size, requires_grad=True) for size in (shape, shape[1], shape[1])]

    def run(threads):
        torch.set_num_threads(threads)
        y = tw.layer_norm(*inputs)
        return y, *torch.autograd.grad(y, inputs, inputs[0].detach().flip(0))

    assert all(torch.equal(a, b) for a, b in zip(run(1), run(3), strict=True))


def test_nan_stays_in_its_row(place):
    x = torch.randn(3, 67, device=place.device)
    x[1, 7] = float("nan")
    assert tw.layer_norm(x).isnan().sum(1).tolist() == [0, 67, 0]


def test_autocast_keeps_the_inputs_dtype(native):
    x, weight = torch.randn(2, 96, device=native.device).half(), torch.randn(96, device=native.device)
    with torch.autocast(native.device, torch.bfloat16):
        assert tw.layer_norm(x, weight).dtype == torch.float16


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (lambda x: tw.layer_norm(x.long()), TypeError, "layer_norm: x must be a float32.*got a torch.int64"),
        (lambda x: tw.layer_norm(x[0, 0]), ValueError, "x must have at least 1"),
        (lambda x: tw.layer_norm(x, (8,)), TypeError, "weight must be a float32.*got tuple"),
        (lambda x: tw.layer_norm(x, None, torch.ones(7)), ValueError, r"bias must have shape \(8,\); got \(7,\)"),
        (lambda x: tw.layer_norm(x, eps=-1.0), ValueError, "eps must be between"),
        (lambda x: tw.layer_norm(x, out_dtype=torch.float16), ValueError, "out_dtype must be one of"),
    ],
)
def test_bad_input(bad, error, message):
    with pytest.raises(error, match=message):
        bad(torch.randn(2, 8))
