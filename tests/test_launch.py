"""Which compiled kernels the extension launches by itself, decided with a stand-in for the GPU's driver."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

SCRIPT = """
import contextlib
import torch
from tilewright._runtime import gpu_math, launch, targets
from tilewright._tools import offline

torch.cuda.device = lambda index: contextlib.nullcontext()
x = torch.empty(4, 64, device="meta")
with offline.compiling_for(targets.TARGETS["{target}"], print):
    loaded = launch._load(gpu_math._sum_partials, dict(PARTS=4, BLOCK=64), 0, (x, x, 4, 64))
print(loaded and ("starts early" if loaded[4] else "waits"))
"""


@pytest.mark.parametrize(
    ("target", "binary_only", "expected"),
    [("sm90", "0", "starts early"), ("sm80", "0", "waits"), ("sm90", "1", "None")],
)
def test_direct_launch(tmp_path, target, binary_only, expected):
    # Another process, since this one may have Triton's interpreter in place of its compiler.
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "TRITON_STORE_BINARY_ONLY": binary_only}
    command = [sys.executable, "-c", SCRIPT.format(target=target)]
    ran = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert ran.stdout.strip() == expected, ran.stderr
