"""Runs rank_checks.py once, in two processes joined by gloo on loopback, and reports each check as a test."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

pytestmark = pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")

HERE = Path(__file__).parent
DEADLINE = 240  # seconds; only a hang comes near it


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each rank, what each check that it finished raised, and its output."""
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "TRITON_INTERPRET": "1",
        "PYTHONPATH": os.pathsep.join([str(HERE.parent), str(HERE.parent.parent / "examples"), *sys.path]),
    }
    processes, end = [], time.monotonic() + DEADLINE
    try:
        for rank in range(2):
            (folder / f"{rank}.json").write_text("{}")
            with (folder / f"{rank}.log").open("w") as log:
                command = [sys.executable, HERE / "rank_checks.py", str(rank), folder]
                processes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        for process in processes:
            process.wait(max(end - time.monotonic(), 0))
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [(json.loads((folder / f"{r}.json").read_text()), (folder / f"{r}.log").read_text()) for r in range(2)]


def test_every_check_passes_on_both_ranks(outcomes, subtests):
    # One test, so that parallel test workers do not each start a pair.
    for rank, (errors, log) in enumerate(outcomes):
        for name, error in errors.items():
            with subtests.test(name, rank=rank):
                assert not error, error
        assert "finished" in errors, log
