import gc
import importlib.util
import os
import sys

import pytest
import torch

# Triton reads this when it is imported, so one process has either the interpreter or the compiler.
if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"
    import interpreter_shim

    interpreter_shim.install()

# On some CPUs, importing bitsandbytes fetches a kernel from the Hub, if it finds the package that does so.
if "kernels" not in sys.modules and all(map(importlib.util.find_spec, ("bitsandbytes", "kernels"))):
    sys.modules["kernels"] = None
    importlib.import_module("bitsandbytes")
    del sys.modules["kernels"]

from hypothesis import HealthCheck, settings
from places import EVERYWHERE, NATIVE

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    gc.set_threshold(100_000)  # imports and torch.compile make objects by the million, and few are garbage
    # The workers inherit this. A thread that spins would take its core from another of them.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, min(2, torch.get_num_threads() // int(workers))))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    gc.freeze()  # torch.compile and Trainer collect often, and would walk every imported module each time


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def sharing_the_gpu():
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:  # the other workers need it
        torch.cuda.empty_cache()


@pytest.fixture(params=EVERYWHERE, ids=str)
def place(request):
    """Each CPU instruction set, and Triton, with the back end forced."""
    with request.param.entered():
        yield request.param


@pytest.fixture(params=NATIVE, ids=str)
def native(request):
    """The CPU, and the GPU if there is one, with the choice of back end left to the op."""
    return request.param


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
