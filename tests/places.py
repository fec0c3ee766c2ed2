"""Where a kernel can run on this machine."""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

import tilewright as tw
from tilewright._runtime import cpu
from tilewright._runtime.registry import OPS
from tilewright._testing.suite import Case
from tilewright._tools.accuracy import check_case


@dataclass(frozen=True)
class Place:
    name: str
    device: str
    backend: str

    def __str__(self):
        return self.name

    @contextmanager
    def entered(self):
        with ExitStack() as stack:
            if self.name in cpu.ISAS:
                stack.enter_context(cpu.use_isa(self.name))
            stack.enter_context(tw.use_backend(self.backend))
            yield

    def check(self, op_name, arguments, dtype=torch.float32, *, seed=0, adapter=None):
        """Assert that one call, made by `arguments(Inputs)`, matches float64 here, forward and backward."""
        with self.entered():
            case = Case("ad hoc", arguments, adapter=adapter)
            verdict = check_case(OPS[op_name], case, dtype, self.device, self.backend, seed=seed)
        assert not verdict.failures, verdict.failures


INTERPRETER = Place("interpreter", "cpu", "triton")
GPUS = [Place("gpu", "cuda", "triton")] if torch.cuda.is_available() else []
ON_HOPPER = GPUS and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
TRITON = [INTERPRETER] if os.environ.get("TRITON_INTERPRET") == "1" else GPUS
EVERYWHERE = [Place(isa, "cpu", "cpu") for isa in cpu.USABLE_ISAS] + TRITON
NATIVE = [Place("cpu", "cpu", "cpu"), *GPUS]
