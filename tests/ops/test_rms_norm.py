import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tilewright._testing.suite import FLOATS, call


@given(rows=st.integers(0, 9), width=st.integers(1, 300), skip=st.integers(0, 3), dtype=st.sampled_from(FLOATS))
def test_any_shape_and_offset(place, rows, width, skip, dtype):
    def arguments(make):
        x, residual = make.randn(rows, width + skip)[:, skip:], make.randn(rows, width)
        return call(x, residual, make.randn(width), 0.1)

    place.check("add_rms_norm", arguments, dtype)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-3), (torch.bfloat16, 1.6e-2)])
def test_each_element_is_close(place, dtype, tolerance):
    x, weight = torch.randn(8, 1000, device=place.device).to(dtype), torch.randn(1000, device=place.device).to(dtype)
    expected = F.rms_norm(x.double(), (1000,), weight.double(), 1e-6)
    torch.testing.assert_close(tw.rms_norm(x, weight).double(), expected, rtol=tolerance, atol=tolerance)


def test_the_sum_may_overflow_float16(place):
    x = torch.full((2, 64), 40000.0, dtype=torch.float16, device=place.device, requires_grad=True)
    y, total = tw.add_rms_norm(x, x)
    assert y.eq(1).all()
    assert total.isinf().all()
    assert torch.autograd.grad(y, x, torch.randn_like(y))[0].isfinite().all()


@pytest.mark.parametrize("width", [67, 1004, 4096, 140000])
def test_a_rows_bits_do_not_depend_on_the_batch(place, width):
    x = torch.randn(5, width, device=place.device)
    weight = torch.randn(width, device=place.device)
    shifted = torch.cat([x.new_zeros(1), x[3]])[1:]
    assert torch.equal(tw.rms_norm(x, weight)[3], tw.rms_norm(x[3], weight))
    assert torch.equal(tw.rms_norm(x, weight)[3], tw.rms_norm(shifted, weight))


@pytest.mark.parametrize("shape", [(300, 1000), (2, 200000)])
def test_bits_do_not_depend_on_the_thread_count(two_threads, shape):
    x, weight = torch.randn(shape, requires_grad=True), torch.randn(shape[1], requires_grad=True)

    def run(threads):
        torch.set_num_threads(threads)
        y = tw.rms_norm(x, weight)
        return y, *torch.autograd.grad(y, (x, weight), x.detach().flip(0))

    assert all(torch.equal(a, b) for a, b in zip(run(1), run(3), strict=True))


def test_only_one_result_used(place):
    x, residual = (torch.randn(3, 16, device=place.device, requires_grad=True) for _ in range(2))
    y, total = tw.add_rms_norm(x, residual)
    assert all(grad.eq(1).all() for grad in torch.autograd.grad(total.sum(), (x, residual), retain_graph=True))
    expected = torch.autograd.grad(F.rms_norm(x + residual, (16,), eps=1e-6)[:, 0].sum(), (x, residual))
    torch.testing.assert_close(torch.autograd.grad(y[:, 0].sum(), (x, residual)), expected)


def test_eps_none_is_pytorchs_default(place):
    x = torch.randn(3, 32, device=place.device).bfloat16() * 1e-4
    torch.testing.assert_close(tw.rms_norm(x, eps=None), F.rms_norm(x, (32,)))


def test_nan_stays_in_its_row(place):
    x = torch.ones(3, 40, dtype=torch.bfloat16, device=place.device)
    x[1, 7] = float("nan")
    assert tw.rms_norm(x).isnan().sum(1).tolist() == [0, 40, 0]


@pytest.mark.parametrize("where", ["fresh", "strided", "x", "overlapping"])
def test_out(place, where):
    memory = torch.randn(7, 32, device=place.device)
    x = memory[:6]
    expected = F.rms_norm(x, (32,), eps=1e-6)
    out = {"fresh": x.clone(), "strided": x.new_empty(32, 6).T, "x": x, "overlapping": memory[1:]}[where]
    version = out._version
    assert tw.rms_norm(x, out=out) is out
    assert out._version > version
    torch.testing.assert_close(out, expected)


def test_autocast_keeps_the_inputs_dtype(native):
    x, weight = torch.randn(2, 8, device=native.device), torch.randn(8, device=native.device)
    with torch.autocast(native.device, torch.bfloat16):
        assert (tw.rms_norm(x, weight).dtype, tw.rms_norm(x.bfloat16(), weight).dtype) == (
            torch.float32,
            torch.bfloat16,
        )


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (lambda x: tw.rms_norm(x.long()), TypeError, "rms_norm: x must be a float32.*got a torch.int64"),
        (lambda x: tw.rms_norm(x.to_sparse()), TypeError, "sparse"),
        (lambda x: tw.rms_norm(x[0, 0]), ValueError, "x must have at least 1"),
        (lambda x: tw.rms_norm(x, torch.ones(7)), ValueError, r"weight must have shape \(8,\); got \(7,\)"),
        (lambda x: tw.rms_norm(x, torch.ones(8, device="meta")), ValueError, "weight must be on cpu"),
        (lambda x: tw.rms_norm(x, eps=-1.0), ValueError, "eps must be between"),
        (lambda x: tw.rms_norm(x, eps="small"), TypeError, "eps must be a number"),
        (lambda x: tw.rms_norm(x, out=x.half()), TypeError, "out must have dtype"),
        (lambda x: tw.rms_norm(x, out=x[:1].expand(2, 8)), ValueError, "expanded"),
        (lambda x: tw.rms_norm(x.requires_grad_(), out=torch.empty(2, 8)), ValueError, "not differentiable"),
        (lambda x: tw.add_rms_norm(x, x[:1]), ValueError, "add_rms_norm: residual must have shape"),
    ],
)
def test_bad_input(bad, error, message):
    with pytest.raises(error, match=message):
        bad(torch.randn(2, 8))
