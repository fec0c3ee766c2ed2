import dataclasses
import json
import os

import pytest
import torch

from tilewright._fused import cases as block_cases
from tilewright._fused import gate
from tilewright._fused.projection import DenseGradients
from tilewright._ops.rms_norm import cases
from tilewright._runtime import cpu, scope, targets
from tilewright._tools import evidence, workers

VERIFY = ("verify", "rms_norm", "--device", "cpu", "--jobs", 1)


@pytest.fixture
def one_case(monkeypatch):
    suite = cases.SUITES["rms_norm"]
    monkeypatch.setitem(cases.SUITES, "rms_norm", dataclasses.replace(suite, cases=suite.cases[:1]))


def plant(monkeypatch, kernel, spoil):
    """Call `spoil` with the arguments of a C++ kernel, after the kernel."""
    right = getattr(cpu.kernels, kernel)
    monkeypatch.setattr(scope, "open_scopes", {object()})  # or a replay from an earlier test would skip `spoil`
    monkeypatch.setattr(cpu.kernels, kernel, lambda *arguments: (right(*arguments), spoil(*arguments)))


def test_right_kernels_pass_in_every_dtype_and_instruction_set(command, one_case):
    status, printed = command(*VERIFY, "--json")
    report = json.loads(printed)
    assert (status, report["passed"]) == (0, True)
    assert {(check["target"], check["dtype"]) for check in report["checks"]} == {
        (isa, dtype) for isa in cpu.USABLE_ISAS for dtype in ("float32", "float16", "bfloat16")
    }
    assert all(check["backends"] == ["cpu"] and 0 < check["error"] <= check["allowed"] for check in report["checks"])


@pytest.mark.parametrize(
    ("kernel", "spoil", "complaint"),
    [
        ("rms_norm_forward", lambda *a: a[3].mul_(1.0001), "[llama, float32]: output 0: error"),
        ("rms_norm_forward", lambda *a: a[3].view(-1)[-1].fill_(torch.nan), "output 0: error inf"),
        ("rms_norm_forward", lambda *a: a[0].data.add_(1), "input 0 was modified"),
        ("rms_norm_forward", lambda *a: 1 / 0, "ZeroDivisionError"),
        ("rms_norm_backward", lambda *a: [t for t in a if torch.is_tensor(t)][-1].zero_(), "gradient 1: error"),
    ],
)
def test_a_wrong_kernel_fails(command, one_case, monkeypatch, kernel, spoil, complaint):
    plant(monkeypatch, kernel, spoil)
    status, printed = command(*VERIFY)
    assert status == 1
    assert complaint in printed


@pytest.mark.parametrize(
    ("owner", "name", "planted", "complaint"),
    [
        (gate, "prepare", lambda *_: None, "the block declined the call"),
        (DenseGradients, "of_parameters", lambda self, dy, x: [0 * self.weight, None], "gradient 2: error"),
    ],
)
def test_a_block_that_declines_or_is_wrong_fails(command, monkeypatch, owner, name, planted, complaint):
    suite = block_cases.SUITES["gate_and_project"]
    monkeypatch.setitem(block_cases.SUITES, "gate_and_project", dataclasses.replace(suite, cases=suite.cases[:1]))
    monkeypatch.setattr(owner, name, planted)
    status, printed = command("verify", "gate_and_project", *VERIFY[2:])
    assert status == 1
    assert complaint in printed


def test_a_block_may_decline_where_its_op_is_left_to_pytorch(command, monkeypatch):
    monkeypatch.setattr(targets, "lacks_matrix_units", lambda x: "this device has no matrix units")
    status, printed = command("verify", "norm_and_swiglu", *VERIFY[2:], "--quick", "--json")
    assert status == 0
    assert {(check["forced"], "reference" in check["backends"]) for check in json.loads(printed)["checks"]} == {
        (False, True),
        (True, False),
    }


def test_a_failure_is_recorded_and_reported_in_strict_json(command, one_case, monkeypatch, tmp_path):
    plant(monkeypatch, "rms_norm_forward", lambda *a: a[3].fill_(torch.nan))
    status, printed = command(*VERIFY, "--json", "--record", tmp_path)
    assert (status, json.loads(printed, parse_constant=pytest.fail)["passed"]) == (1, False)
    found = {(record.target, record.method, record.outcome) for record in evidence.load(tmp_path)}
    assert found == {(isa, "hardware", evidence.Outcome(3, 3, ("cpu",))) for isa in cpu.USABLE_ISAS}


def test_mistakes_are_named(command):
    assert command("verify", "rmsnorm")[0] == 2
    assert "did you mean rms_norm" in command("verify", "rmsnorm")[1]
    status, printed = command("verify", "--device", "cpu", "--targets", "gfx942")
    assert status == 2
    assert "cannot run gfx942 here" in printed


def test_a_dying_process_costs_only_its_own_task():
    # Each worker process evaluates the expression itself.
    results = workers.run_all(eval, [("__import__('os')._exit(9)",), ("__import__('os').getpid()",), ("1 / 0",)], 2)
    assert results[0] == workers.Crash("the process died")
    assert isinstance(results[1], int)
    assert results[1] != os.getpid()
    assert results[2] == workers.Crash("ZeroDivisionError: division by zero")
