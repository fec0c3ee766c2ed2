"""What this machine is, and `tilewright info`."""

import argparse
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

import tilewright
from tilewright._runtime import cpu, targets
from tilewright._tools import output

_PACKAGES = ("torch", "triton", "transformers", "liger-kernel", "flashinfer-python", "torchao")


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: the GPU if there is one (cuda on AMD too)")


def chosen_device(args: argparse.Namespace) -> str:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise output.UsageError("--device cuda: PyTorch sees no GPU")
    return args.device or best_device()


def cpu_name() -> str:
    """With the family and model, since virtual machines hide the marketing name."""
    cpuinfo = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", cpuinfo.read_text(), re.MULTILINE)) if cpuinfo.exists() else {}
    if "model name" in fields and "cpu family" in fields:
        return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    return f"{platform.machine()} (part {fields['CPU part']})" if "CPU part" in fields else platform.machine()


def installed_version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def versions(*, gpu: bool) -> str:
    """Of the libraries that a result depends on."""
    torch_version = f"torch {torch.__version__.partition('+')[0]}"
    return f"{torch_version}, Triton {importlib.import_module('triton').__version__}" if gpu else torch_version


def describe() -> dict[str, Any]:
    facts: dict[str, Any] = {"tilewright": tilewright.__version__, "python": platform.python_version()}
    facts |= {package: installed_version(package) for package in _PACKAGES}
    facts |= {"cpu": cpu_name(), "isa": cpu.active_isa(), "threads": torch.get_num_threads()}
    facts["pytorch_huge_pages"] = os.environ.get("THP_MEM_ALLOC_ENABLE") == "1"
    has_gpu = torch.cuda.is_available()
    facts["gpu"] = torch.cuda.get_device_name() if has_gpu else None
    facts["gpu_target"] = targets.device_target(torch.cuda.current_device()).name if has_gpu else None
    return facts


def summary(device: str) -> str:
    facts = describe()
    hardware = facts["gpu"] if device == "cuda" else f"{facts['cpu']}, {facts['isa']}, {facts['threads']} threads"
    return f"{hardware}, torch {facts['torch']}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    facts = describe()
    rows = [(name, "none" if value is None else value) for name, value in facts.items()]
    print(output.as_json(facts) if args.json else output.table(("item", "value"), rows, left=2))
    return 0
