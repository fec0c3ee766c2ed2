"""The emulator on compiled kernels. Each runs in another process, since this one may have Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tilewright._tools import evidence

pytest.importorskip("triton")

ROOT = Path(__file__).parents[1]
TARGETS = ("gfx1151", "gfx942")


def python(*arguments):
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def outcomes(script):
    ran = python(ROOT / "tests" / "emulated" / script)
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)


def test_planted_faults_are_caught():
    found = outcomes("planted_faults.py")
    for target in TARGETS:
        said = found[target]
        assert said["rms_norm"] == said["copy"] == ""
        assert "depends on the order of the waves" in said["barriers removed"]
        assert "output 0: error" in said["wrong lane shift"]
        assert "access outside LDS" in said["LDS offset too large"]
        assert "an unwritten register, LDS word or scratch word reaches" in said["LDS stores removed"]
        assert "an unwritten register, LDS word or scratch word reaches out" in said["unwritten register"]
        assert "unknown opcode, at `v_" in said["unknown opcode"]
        assert "4 bytes at offset 400 of out, which has 400" in said["store one past the end"]
        assert "planted_faults.py:" in said["store one past the end"]
        assert "access before a pointer, which the hardware would drop: offset -4" in said["load one before the start"]
        assert "output 0: error inf" in said["last element not stored"]
        assert "does not finish" in said["endless loop"]
    assert found["gfx1151"]["wave32 assumption"] == ""
    assert "output 0: error" in found["gfx942"]["wave32 assumption"]
    assert found["gaps"] == ["gpu.wide was not executed on gfx942, where norm can choose it"]


def test_what_triton_compiles_agrees_with_pytorch():
    found = outcomes("language.py")
    assert len(found) >= 2 * 10
    assert {name: failure for name, failure in found.items() if failure} == {}


def test_results_are_recorded_and_not_repeated(tmp_path):
    command = ["-m", "emulator", "append_paged_kv", "--targets", "gfx942", "--jobs", "1", "--record", tmp_path]
    ran = python(*command)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    (record,) = evidence.load(tmp_path)
    assert (record.op, record.target, record.method) == ("append_paged_kv", "gfx942", "emulated")
    assert f"emulate: {record.outcome.checks} passed, 0 failed" in ran.stdout
    assert "emulate: 0 passed, 0 failed" in python(*command, "--stale").stdout
