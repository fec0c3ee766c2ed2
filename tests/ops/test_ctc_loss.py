import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from places import TRITON

from tilewright._testing.suite import call
from tilewright.losses import ctc_loss


def test_against_every_path_counted_out(place):
    log_probs, target = torch.randn(5, 3).log_softmax(-1), [2, 2, 1]
    likelihood = sum(
        log_probs.double()[range(5), path].sum().exp()
        for path in itertools.product(range(3), repeat=5)
        if [label for label, _ in itertools.groupby(path) if label] == target
    )
    loss = ctc_loss(log_probs.to(place.device), torch.tensor(target), 5, 3, reduction="none")
    assert loss.shape == ()
    assert loss.item() == pytest.approx(-math.log(likelihood), rel=1e-6)


@settings(max_examples=5)
@given(lengths=st.lists(st.tuples(st.integers(0, 7), st.integers(0, 4)), min_size=1, max_size=2), joined=st.booleans())
def test_any_lengths(place, lengths, joined):
    def arguments(make):
        frames, labels = make.tensor(lengths, dtype=torch.int64).unbind(1)
        targets = make.randint(3, sum(length for _, length in lengths)) if joined else make.randint(3, len(lengths), 4)
        return call(
            make.tensor(make.noise(7, len(lengths), 4).log_softmax(-1)),
            targets,
            frames,
            labels,
            blank=3,
            zero_infinity=True,
        )

    place.check("ctc_loss", arguments)


@pytest.mark.parametrize("where", TRITON, ids=str)
def test_a_target_longer_than_one_scan_holds(where, monkeypatch):
    from tilewright._ops.losses.ctc import gpu

    monkeypatch.setitem(gpu._MOST_STATES, "default", 8)
    targets = torch.tensor([[1, 2, 3, 1, 2, 3, 1, 2, 3, 3]], device=where.device)
    where.check("ctc_loss", lambda make: call(make.tensor(make.noise(14, 1, 4).log_softmax(-1)), targets, [14], [10]))


def test_padding_may_hold_anything(place):
    log_probs = torch.randn(6, 1, 4, device=place.device).log_softmax(-1)
    log_probs[4:] = math.nan
    log_probs.requires_grad_()
    loss = ctc_loss(log_probs, torch.tensor([[3, 1, -100, 3, 2**40]], device=place.device), [4], [2])
    expected = F.ctc_loss(log_probs[:4].cpu(), torch.tensor([[3, 1]]), [4], [2])
    torch.testing.assert_close(loss.cpu(), expected)
    torch.testing.assert_close(torch.autograd.grad(loss, log_probs), torch.autograd.grad(expected, log_probs))


def test_an_impossible_class_has_a_zero_gradient(place):
    log_probs = torch.tensor([[0.0, -math.inf], [-math.inf, 0.0]], device=place.device, requires_grad=True)
    loss = ctc_loss(log_probs, torch.tensor([1]), 2, 1)
    assert loss == 0
    assert torch.autograd.grad(loss, log_probs)[0].abs().max() < 1e-6


def test_an_empty_batch(place):
    log_probs = torch.zeros(3, 0, 4, device=place.device, requires_grad=True)
    loss = ctc_loss(log_probs, torch.zeros(0, 2, dtype=torch.int64), [], [])
    assert loss == 0
    assert torch.autograd.grad(loss, log_probs)[0].shape == (3, 0, 4)


@pytest.mark.parametrize(
    ("targets", "frames", "labels", "name"),
    [
        ([1, 4], 5, 2, "targets"),
        ([-1, 1], 5, 2, "targets"),
        ([1, 0], 5, 2, "targets"),
        ([1, 2], 6, 2, "input_lengths"),
        ([1, 2], 5, 3, "target_lengths"),
        ([1, 2], 5, -1, "target_lengths"),
    ],
)
def test_an_index_out_of_range(native, targets, frames, labels, name, monkeypatch):
    log_probs = torch.zeros(5, 1, 4, device=native.device, requires_grad=True)
    indices = [torch.tensor([values], device=native.device) for values in (targets, frames, labels)]
    if native.device != "cpu":
        loss = ctc_loss(log_probs, *indices, zero_infinity=True)
        assert loss.isnan()
        assert torch.autograd.grad(loss, log_probs)[0].isnan().all()
        monkeypatch.setenv("TILEWRIGHT_DEBUG", "1")
    for dtype in (torch.float32, torch.float64):
        with pytest.raises(IndexError, match=f"ctc_loss: {name} must"):
            ctc_loss(log_probs.to(dtype), *indices)


def test_bad_arguments():
    log_probs, joined = torch.zeros(5, 2, 4), torch.ones(3, dtype=torch.int64)
    with pytest.raises(ValueError, match="target_lengths must add up to the 3 targets; got 2"):
        ctc_loss(log_probs, joined, [5, 5], [1, 1])
    with pytest.raises(ValueError, match=r"input_lengths must have shape \(2,\)"):
        ctc_loss(log_probs, joined, [5], [1, 2])
    with pytest.raises(IndexError, match="blank must be between 0 and 3"):
        ctc_loss(log_probs, joined, [5, 5], [1, 2], blank=4)


def test_joined_targets_compile_with_no_look_at_the_lengths(native):
    log_probs = torch.randn(4, 2, 3, device=native.device).log_softmax(-1)
    arguments = torch.tensor([1, 2, 1, 2, 1, 2, 1, 2], device=native.device), (4, 4), (6, 2)
    compiled = torch.compile(ctc_loss, fullgraph=True, backend="aot_eager")
    expected = F.ctc_loss(log_probs, *arguments, reduction="none")
    torch.testing.assert_close(compiled(log_probs, *arguments, reduction="none"), expected)
