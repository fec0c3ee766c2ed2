"""`lora_linear`, beyond its cases."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright._ops.lora.cases import layer, seeded


@settings(max_examples=6)
@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 70), st.integers(1, 70), st.sampled_from([0.0, 0.4]))
def test_any_sizes(place, rows, inputs, outputs, rank, dropout_p):
    arguments = layer(rows, inputs, outputs, rank=rank, bias=True, frozen=False, dropout_p=dropout_p)
    place.check("lora_linear", arguments, adapter=seeded)


def test_dropout_keeps_its_share_evenly_and_scales_it(place):
    x, identity = torch.ones(128, 64, device=place.device), torch.eye(64, device=place.device)
    first, second = (tw.lora_linear(x, 0 * identity, identity, identity, scale=3, dropout_p=0.25) for _ in range(2))
    assert first.unique().tolist() == [0, 4]
    kept = (first > 0).float()
    assert abs(kept.mean() - 0.75) < 0.02
    assert max((kept.mean(axis) - 0.75).abs().max() for axis in (0, 1)) < 0.2
    assert abs((first == second).float().mean() - (0.75**2 + 0.25**2)) < 0.02


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weight": torch.ones(5, 7)}, ValueError, r"weight must have shape \(N, 8\)"),
        ({"a": torch.ones(8, 2)}, ValueError, r"a must have shape \(r, 8\)"),
        ({"b": torch.ones(5, 3)}, ValueError, r"b must have shape \(5, 2\)"),
        ({"bias": torch.ones(1)}, ValueError, r"bias must have shape \(5,\)"),
        ({"a": torch.ones(2, 8).half()}, TypeError, "a must have dtype"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be between"),
        ({"scale": "2"}, TypeError, "scale must be a number"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    arguments = {"x": torch.ones(3, 8), "weight": torch.ones(5, 8), "a": torch.ones(2, 8), "b": torch.ones(5, 2)}
    with pytest.raises(error, match=f"^lora_linear: {message}"):
        tw.lora_linear(**arguments | changes)
