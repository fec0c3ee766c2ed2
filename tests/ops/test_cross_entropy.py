import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw


@given(
    shape=st.tuples(st.integers(1, 6), st.integers(1, 70), st.integers(1, 3)),
    soft=st.booleans(),
    weighted=st.booleans(),
    smoothing=st.sampled_from([0.0, 0.2, 1.0]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
)
def test_matches_pytorch_in_float64(place, shape, soft, weighted, smoothing, reduction):
    logits = (3 * torch.randn(shape, device=place.device)).requires_grad_()
    target = torch.rand_like(logits) if soft else torch.randint(shape[1], shape[::2], device=place.device)
    if not soft:
        target.view(-1)[1::3] = -100
    weight = torch.rand(shape[1], device=place.device) + 0.1 if weighted else None
    options = {"reduction": reduction, "label_smoothing": smoothing}
    ours = tw.cross_entropy(logits, target, weight, dim=1, **options)
    wide = [t.double() if t is not None and t.is_floating_point() else t for t in (logits, target, weight)]
    exact = F.cross_entropy(*wide, **options).float()
    grads = [torch.autograd.grad(loss.sum(), logits) for loss in (ours, exact)]
    torch.testing.assert_close((ours, grads[0]), (exact, grads[1]), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize(("factor", "expected"), [(0.0, 6.907755), (1e-4, 6.912527)])
def test_z_loss(place, factor, expected):
    logits, target = torch.zeros(4, 1000, device=place.device), torch.arange(4, device=place.device)
    assert tw.cross_entropy(logits, target, z_loss=factor).item() == pytest.approx(expected, abs=2e-6)


def test_ignored_rows_count_for_nothing_whatever_they_hold(place):
    logits = torch.full((3, 20), float("nan"), device=place.device, requires_grad=True)
    loss = tw.cross_entropy(logits, torch.full((3,), -100, device=place.device))
    assert loss.item() == 0
    assert torch.autograd.grad(loss, logits)[0].eq(0).all()


def test_nan_is_kept(place):
    logits = torch.zeros(2, 40, device=place.device)
    logits[1, 33] = float("nan")
    losses = tw.cross_entropy(logits, torch.tensor([0, 0], device=place.device), reduction="none")
    assert losses.isnan().tolist() == [False, True]


def test_logits_survive_two_backward_passes(place):
    logits, target = torch.randn(5, 30, device=place.device, requires_grad=True), torch.arange(5, device=place.device)
    before = logits.detach().clone()
    loss = tw.cross_entropy(logits, target) + (logits * logits).mean()
    loss.backward(retain_graph=True)
    loss.backward()
    assert torch.equal(logits, before)
    (expected,) = torch.autograd.grad(F.cross_entropy(logits, target) + (logits * logits).mean(), logits)
    torch.testing.assert_close(logits.grad, 2 * expected)


@pytest.mark.parametrize("wrong", [30, -1, 2**40])
def test_a_target_out_of_range(place, wrong, monkeypatch):
    logits, target = torch.randn(2, 30, device=place.device), torch.tensor([3, wrong], device=place.device)
    if place.device == "cuda":
        assert tw.cross_entropy(logits, target, logits[0].abs(), reduction="none").isnan().tolist() == [False, True]
        monkeypatch.setenv("TILEWRIGHT_DEBUG", "1")
    with pytest.raises(IndexError, match=f"cross_entropy: target must be between 0 and 29.*got {wrong}"):
        tw.cross_entropy(logits, target)


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (lambda z, t: tw.cross_entropy(z[None], t[None]), ValueError, "need dim"),
        (lambda z, t: tw.cross_entropy(z, t, dim=2), IndexError, "dim must be between"),
        (lambda z, t: tw.cross_entropy(z, t[:2]), ValueError, r"target must have shape \(3,\)"),
        (lambda z, t: tw.cross_entropy(z, t.float()), ValueError, "probabilities"),
        (lambda z, t: tw.cross_entropy(z, t.bool()), TypeError, "integer tensor"),
        (lambda z, t: tw.cross_entropy(z[:, :0], t), ValueError, "at least one class"),
        (lambda z, t: tw.cross_entropy(z, t, torch.ones(3)), ValueError, "weight must have shape"),
        (lambda z, t: tw.cross_entropy(z, t, reduction="avg"), ValueError, "got 'avg'"),
        (lambda z, t: tw.cross_entropy(z, t, label_smoothing=2), ValueError, "label_smoothing"),
        (lambda z, t: tw.cross_entropy(z, t, softcap=0), ValueError, "softcap must be positive"),
    ],
)
def test_bad_input(bad, error, message):
    with pytest.raises(error, match=message):
        bad(torch.randn(3, 5), torch.arange(3))
