"""Runs launched.py on two CPU processes over gloo, and on one GPU over NCCL."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.parametrize(("backend", "processes"), [("gloo", 2), pytest.param("nccl", 1, marks=pytest.mark.gpu)])
def test_ddp_and_accelerates_fsdp2(backend, processes):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join([str(HERE.parent), *sys.path])}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if backend == "gloo":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={processes}"]
    ran = subprocess.run([*command, HERE / "launched.py"], env=environment, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.count(f" over {backend}") == 4 * processes
