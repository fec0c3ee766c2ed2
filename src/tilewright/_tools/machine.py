"""What this machine is, and `tilewright info`."""

import argparse
import importlib
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

import tilewright
from tilewright._runtime import cpu, targets
from tilewright._runtime.registry import HAS_TRITON
from tilewright._tools import libraries, output

_DESCRIBED = ("torch", "triton", *libraries.distributions(("transformers", "liger", "flashinfer", "torchao")))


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


def huge_pages() -> str:
    """Who gets huge pages, without which page faults outweigh most kernels."""
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    mode = re.findall(r"\[(\w+)\]", setting.read_text())[0] if setting.exists() else "never"
    if mode == "never":
        return "no huge pages"
    return (
        "huge pages for all"
        if mode == "always" or os.environ.get("THP_MEM_ALLOC_ENABLE") == "1"
        else "huge pages on request"
    )


def gpu_architecture() -> str:
    """Such as "sm90" or "gfx1151", whether or not it has tiles of its own."""
    return targets.architecture(torch.cuda.current_device())


def versions(*, gpu: bool) -> str:
    """Of the libraries that a result depends on."""
    torch_version = f"torch {torch.__version__.partition('+')[0]}"
    return f"{torch_version}, Triton {importlib.import_module('triton').__version__}" if gpu else torch_version


def describe() -> dict[str, Any]:
    facts: dict[str, Any] = {"tilewright": tilewright.__version__, "python": platform.python_version()}
    facts |= {name: libraries.installed_version(name) for name in _DESCRIBED}
    facts |= {"cpu": cpu_name(), "isa": cpu.active_isa(), "threads": torch.get_num_threads()}
    facts["memory"] = huge_pages()
    has_gpu = torch.cuda.is_available()
    facts["gpu"] = torch.cuda.get_device_name() if has_gpu else None
    facts["gpu_target"] = targets.device_target(torch.cuda.current_device()).name if has_gpu else None
    facts["fast_paths_off"] = fast_paths_off()
    return facts


def fast_paths_off() -> list[str]:
    found = cpu.fast_paths_off()
    if not torch.cuda.is_available():
        return found
    if not HAS_TRITON:
        return [*found, "every GPU kernel is off: Triton is not installed"]
    target = targets.device_target(torch.cuda.current_device())
    if not target.matrix_units:
        found.append(f"attention and products are PyTorch's: {targets.NO_MATRIX_UNITS}")
    return found + targets.fast_paths_off(target)


def summary(device: str) -> str:
    facts = describe()
    hardware = "{gpu}" if device == "cuda" else "{cpu}, {isa}, {threads} threads, {memory}"
    return f"{hardware.format_map(facts)}, {versions(gpu=device == 'cuda')}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    facts = describe()
    rows = [(name, "none" if value is None else value) for name, value in facts.items() if name != "fast_paths_off"]
    rows += [("fast_paths_off", text) for text in facts["fast_paths_off"] or ["none"]]
    print(output.as_json(facts) if args.json else output.table(("item", "value"), rows, left=2))
    return 0
