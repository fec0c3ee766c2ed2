"""Saving and loading the optimizer."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from stepping import assert_identical, assert_near, parameters, snapshot, train
from torch.optim.lr_scheduler import OneCycleLR

from tilewright.optim import AdamW

# For None and 8: `snapshot` of `AdamW(parameters(), 0.1, state_bits=...)` after `train(..., range(3))`.
FIXTURE = Path(__file__).parent.parent / "fixtures" / "adamw_state_v1.pt"


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


def copies_of(params):
    return [torch.nn.Parameter(param.detach().clone()) for param in params]


@pytest.mark.parametrize("state_bits", [None, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_resuming_gives_the_bits_of_an_unbroken_run(native, dtype, state_bits):
    options = {"max_grad_norm": 1.0, "state_bits": state_bits}
    unbroken = AdamW(parameters(native.device, dtype), 0.1, **options)
    resumed = AdamW(copies_of(train(unbroken, range(3))), **options)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    cloned = pickle.loads(pickle.dumps(unbroken))
    for optimizer in (unbroken, resumed, cloned):
        train(optimizer, range(3, 6))
    assert_identical([snapshot(resumed), snapshot(cloned)], [snapshot(unbroken)] * 2)


@pytest.mark.parametrize(("state_bits", "tolerance"), [(None, 1e-5), (8, 2e-2)])
@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
def test_pytorchs_state_carries_on(native, options, state_bits, tolerance):
    theirs = torch.optim.AdamW(parameters(native.device), 0.1, (0.8, 0.9), 0.1, **options)
    ours = AdamW(copies_of(train(theirs, range(3))), state_bits=state_bits)
    ours.load_state_dict(theirs.state_dict())
    assert_near(train(ours, range(3, 5)), train(theirs, range(3, 5)), tolerance)
    assert all(("scales" in state) == bool(state_bits) for state in ours.state.values())


def test_moments_of_another_dtype_are_cast():
    theirs = torch.optim.AdamW(parameters(dtype=torch.bfloat16))
    train(theirs, range(2))
    ours = AdamW(params := parameters(dtype=torch.float16))
    ours.load_state_dict(theirs.state_dict())
    assert_identical(ours.state[params[0]]["exp_avg_sq"], theirs.state_dict()["state"][0]["exp_avg_sq"].float())


def test_pytorch_carries_on_from_ours():
    ours = AdamW(parameters(), 0.1)
    theirs = torch.optim.AdamW(copies_of(train(ours, range(3))))
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    assert_near(train(ours, range(3, 5)), train(theirs, range(3, 5)))


@pytest.mark.parametrize("state_bits", [None, 8])
@pytest.mark.parametrize("saved_bits", [None, 8])
def test_version_1_still_loads(saved_bits, state_bits):
    params, saved = torch.load(FIXTURE, weights_only=True)[saved_bits]
    assert saved["param_groups"][0]["format_version"] == 1
    ours = AdamW(copies_of(params), state_bits=state_bits)
    ours.load_state_dict(saved)
    exact = train(torch.optim.AdamW(parameters(dtype=torch.float64), 0.1), range(4))
    assert_near(train(ours, [3]), exact, 1e-2 if saved_bits or state_bits else 1e-5)


def test_a_tensor_lr_stays_one_and_hooks_see_the_state(native):
    source, seen = AdamW(parameters(), 0.5, state_bits=8), []
    train(source, [0])
    ours = AdamW(params := parameters(native.device), torch.tensor(0.1, device=native.device), state_bits=8)
    ours.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    ours.register_load_state_dict_post_hook(lambda _: seen.append(ours.state[params[0]]["exp_avg_codes"].cpu()))
    ours.load_state_dict({"wrapped": source.state_dict()})
    assert_identical(seen, [source.state_dict()["state"][0]["exp_avg_codes"]])
    assert_identical(ours.param_groups[0]["lr"], torch.tensor(0.5, device=native.device))


def test_its_own_tensors_are_taken_back_without_copies_unless_they_need_converting():
    ours = AdamW(params := parameters())
    train(ours, [0])
    params[1].data = params[1].data.bfloat16()
    before = [ours.state[param]["exp_avg"] for param in params[:2]]
    ours.load_state_dict(ours.state_dict())
    assert ours.state[params[0]]["exp_avg"] is before[0]
    assert_identical(ours.state[params[1]]["exp_avg"], before[1].bfloat16())


def test_state_that_was_loaded_in_inference_mode_can_be_stepped():
    source = AdamW(parameters(dtype=torch.float64))
    ours = AdamW(copies_of(train(source, [0])))
    with torch.inference_mode():
        ours.load_state_dict(source.state_dict())
    assert_identical(train(ours, [1]), train(source, [1]))


def test_the_state_at_the_end_of_a_schedule_loads():
    scheduler = OneCycleLR(source := AdamW(parameters()), 0.1, total_steps=10, anneal_strategy="linear")
    for step in range(10):
        train(source, [step])
        scheduler.step()
    (ours := AdamW(parameters())).load_state_dict(source.state_dict())
    assert ours.param_groups[0]["lr"] == source.param_groups[0]["lr"] < 0


def in_group(**changes):
    return lambda saved: saved["param_groups"][0].update(changes)


def in_state(**changes):
    return lambda saved: saved["state"][2].update(changes)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved.pop("state"), "lacks state"),
        (lambda saved: saved["param_groups"].append({}), "must have 1 parameter groups; got 2"),
        (lambda saved: saved["param_groups"][0].pop("betas"), "lacks betas"),
        (lambda saved: saved["state"].update({9: {}}), "parameter 9, which none of its groups lists"),
        (lambda saved: saved["state"][2].pop("scales"), "parameter 2 must hold step, exp_avg, exp_avg_sq"),
        (in_group(params=[0, 1]), "must have 4 parameters; got 2"),
        (in_group(params=[0, 1, 2, 2]), "each parameter once"),
        (in_group(format_version=2), "format version 2, and this release reads 1; upgrade"),
        (in_group(amsgrad=True), "amsgrad is not supported"),
        (in_group(maximize=True), "maximize is not supported"),
        (in_group(decoupled_weight_decay=False), "Adam's update"),
        (in_group(lr=torch.inf), "lr must be finite"),
        (in_state(step=torch.tensor(torch.nan)), "step in the saved state of parameter 2 must be between"),
        (in_state(step=1.5), "must be a whole number"),
        (in_state(scales=torch.ones(2, 2)), r"scales in .* must have shape \(1, 2\)"),
        (in_state(exp_avg_codes=torch.zeros(())), "must be a torch.int8 tensor"),
        (in_state(exp_avg_codes=torch.zeros(4, dtype=torch.int8)), r"must have shape \(\)"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_refused_and_changes_nothing(spoil, message):
    source, ours = AdamW(parameters(), 0.5, state_bits=8), AdamW(parameters(), state_bits=8)
    train(source, range(2))
    train(ours, [5])
    saved, before = copy.deepcopy(source.state_dict()), snapshot(ours)
    spoil(saved)
    with pytest.raises((TypeError, ValueError), match=f"^AdamW: .*{message}"):
        ours.load_state_dict(saved)
    assert_identical(snapshot(ours), before)
    ours.load_state_dict(source.state_dict())
    assert_identical(ours.state_dict(), source.state_dict())
