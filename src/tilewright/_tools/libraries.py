"""The other libraries that benchmarks run: what they import, and the distributions whose versions are recorded."""

import importlib.metadata
import importlib.util
import re
from collections.abc import Iterable
from typing import NamedTuple


class Library(NamedTuple):
    modules: tuple[str, ...]
    distributions: tuple[str, ...]


_PLAINLY_NAMED = ("transformers", "peft", "trl", "diffusers", "unsloth", "torchao", "bitsandbytes")
# By the first word of a peer's or a module's name.
_LIBRARIES = {
    **{name: Library((name,), (name,)) for name in _PLAINLY_NAMED},
    "liger": Library(("liger_kernel",), ("liger-kernel",)),
    "flashinfer": Library(("flashinfer",), ("flashinfer-python",)),
    "humming": Library(("humming",), ("humming-kernels",)),
    "fla": Library(("fla",), ("flash-linear-attention", "fla-core")),
    "llama": Library(("llama_cpp", "gguf"), ("llama-cpp-python",)),
}


def _behind(names: Iterable[str]) -> list[Library]:
    """A name such as "eager" has none."""
    words = dict.fromkeys(re.split("[^a-z]", name.lower())[0] for name in names)
    return [_LIBRARIES[word] for word in words if word in _LIBRARIES]


def modules(names: Iterable[str]) -> list[str]:
    return [module for each in _behind(names) for module in each.modules]


def is_installed(name: str) -> bool:
    return all(map(importlib.util.find_spec, modules([name])))


def distributions(names: Iterable[str]) -> list[str]:
    return [distribution for each in _behind(names) for distribution in each.distributions]


def installed_version(distribution: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=distribution)), None)


def versions(names: Iterable[str] = _LIBRARIES) -> dict[str, str]:
    """Of those that are installed."""
    return {name: version for name in distributions(names) if (version := installed_version(name))}
