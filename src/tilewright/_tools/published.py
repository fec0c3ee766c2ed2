"""The jobs that the manual publishes, and `tilewright bench --published`, which records those that are due."""

import argparse
import functools
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright._runtime.registry import HAS_TRITON
from tilewright._tools import libraries, output, races
from tilewright._tools.generation import command as generation
from tilewright._tools.generation import jobs as generation_jobs
from tilewright._tools.timing import OURS
from tilewright._tools.training import jobs as training_jobs
from tilewright._tools.training import race as training_race

_OPTION_MODULES = {"lora": "peft", "nf4": "bitsandbytes", "sft": "trl", "dpo": "trl", "grpo": "trl"}


@dataclass(frozen=True)
class Published:
    table: str  # a key of figures.jobs.TABLES
    command: str
    job: str
    peers: tuple[str, ...] = ()
    steps: int | None = None  # the job's own default
    device: str = "cuda"
    headline: str = ""  # its name in the README, if it is there
    needs: tuple[str, ...] = ()  # modules, beside those that its peers and options imply
    triton: tuple[int, ...] = ()  # the oldest under which the peers are at their best

    @property
    def contenders(self) -> tuple[str, ...]:
        return (OURS, *self.peers)

    @property
    def label(self) -> str:
        return f"{self.command} {self.parse().canonical}"

    def parse(self) -> Any:
        if self.command == "training":
            return training_jobs.parse_job(self.job, steps=self.steps)
        return generation_jobs.parse_job(self.job, self.device, steps=self.steps)


_fine_tune = functools.partial(Published, "fine-tune", "training")
_train = functools.partial(Published, "train", "training")
_qlora = functools.partial(Published, "qlora", "training")
_packed = functools.partial(Published, "packed", "generation")
_generate = functools.partial(Published, "generate", "generation")
_encoder = functools.partial(Published, "encoders", "training", peers=("eager",))
_diffusion = functools.partial(Published, "diffusion", "training", peers=("eager",), needs=("diffusers",))
_cold = functools.partial(Published, "cold", steps=1)
_UNSLOTH, _EAGER, _TRANSFORMERS, _LLAMA_CPP = ("unsloth",), ("eager",), ("eager", "compile"), ("llama.cpp",)
# On a large vocabulary, Liger's defaults can be slower than its other loss, or than no Liger at all.
_LIGERS = ("eager", "liger", "liger-logits")

JOBS = (
    _fine_tune("1b,lora", _UNSLOTH, headline="Llama 1.2B, LoRA"),
    _fine_tune("1b,lora,ragged", ("unsloth", "unsloth-trainer"), headline="Llama 1.2B, LoRA on padded chats"),
    _fine_tune("1b,lora,short,ckpt", _UNSLOTH),
    _fine_tune("1b,lora,r64,dropout0.05", _UNSLOTH),
    _fine_tune("1b,lora,float8", _UNSLOTH),
    _fine_tune("8b,lora,ckpt", _UNSLOTH, headline="Llama 8B, LoRA with checkpointing"),
    _fine_tune("qwen3,lora", _UNSLOTH),
    _fine_tune("1b,lora,dpo", _EAGER),
    _fine_tune("1b,lora,grpo", _EAGER),
    _fine_tune("smollm2,lora,ragged,float32,b4", _EAGER, steps=3, device="cpu"),
    _train("1b", ("eager", "compile", "liger"), steps=10, headline="Llama 1.2B"),
    _train("1b,adam8", ("liger",), steps=10),
    _train("1b,ragged", ("liger",)),
    _train("1b,float8", ("liger", "torchao"), steps=10, headline="Llama 1.2B, float8"),
    _train("8b8", ("liger",), steps=10),
    _train("8b8,float8", ("liger", "torchao"), steps=10),
    _train("qwen3", _LIGERS),
    _train("qwen3-moe", ("eager", "liger")),
    _train("qwen3-vl", ("eager", "liger")),
    _train("qwen35", ("liger", "liger-logits"), steps=15, needs=("fla",), triton=(3, 8)),
    _train("gemma3", _LIGERS, headline="Gemma 3 1B"),
    _train("gemma4", _LIGERS),
    _train("oss", _LIGERS),
    _train("smollm2", _EAGER, steps=3, device="cpu"),
    _train("smollm2,float32", _EAGER, steps=3, device="cpu"),
    _train("qwen35-small,float32", _EAGER, steps=3, device="cpu"),
    _qlora("8b,lora,ckpt,nf4", _UNSLOTH, headline="Llama 8B, QLoRA on NF4"),
    _qlora("8b,lora,ckpt,nf4,packed", _UNSLOTH),
    _packed("8b,int4"),
    _packed("8b,int4,b32"),
    _packed("1b,q8_0", _LLAMA_CPP, device="cpu"),
    _packed("1b,q4_0", _LLAMA_CPP, device="cpu", headline="Llama 1.2B in int4, decoding"),
    _generate("1b", _TRANSFORMERS, headline="Llama 1.2B, one row"),
    _generate("1b,b32", _TRANSFORMERS, headline="Llama 1.2B, 32 rows"),
    *map(_generate, ("1b,sample", "1b,b256", "1b,b2,p3000", "1b,lora", "1b,lora,b32", "8b", "8b,b32")),
    *map(_generate, ("qwen3", "qwen3,b32", "qwen3-30b-a3b", "qwen3-30b-a3b,b32")),
    _generate("qwen35", _EAGER),
    _generate("qwen35,b32", _EAGER),
    _generate("qwen35-moe"),
    _generate("1b", _LLAMA_CPP, device="cpu"),
    *map(_encoder, ("modernbert", "bert", "t5", "vit", "whisper")),
    *map(_diffusion, ("unet", "unet,channels_last", "vae", "vae,channels_last")),
    _cold("training", "1b,cold", ("eager", "liger")),
    _cold("generation", "1b,cold", _EAGER, steps=None),
    _cold("generation", "8b,int4,cold", steps=None),
)


def absent_peers(entry: Published, race: races.Race) -> list[str]:
    return [name for name in entry.peers if name not in (*race.contenders, *race.out_of_memory)]


def why_due(entry: Published, race: races.Race | None) -> str:
    """Empty if `race` is a whole and current record of it."""
    if race is None:
        return "not recorded"
    if race.stale:
        return "stale"
    if absent := absent_peers(entry, race):
        return f"recorded without {', '.join(absent)}"
    return f"recorded over only {race.steps} steps" if race.steps < entry.parse().steps else ""


def modules(entry: Published) -> list[str]:
    """Those that it needs, beside transformers."""
    found = [*entry.needs, *libraries.modules(entry.peers)]
    found += [module for option, module in _OPTION_MODULES.items() if option in entry.job.split(",")]
    return list(dict.fromkeys(found))


def _why_not_here(entry: Published) -> str:
    if absent := [module for module in modules(entry) if importlib.util.find_spec(module) is None]:
        return f"{', '.join(absent)} is not installed"
    if entry.triton and (not HAS_TRITON or _triton_version() < entry.triton):
        return f"its peers need Triton {'.'.join(map(str, entry.triton))} or newer"
    return ""


def _triton_version() -> tuple[int, ...]:
    return tuple(map(int, importlib.import_module("triton").__version__.split(".")[:2]))


def _select(names: Sequence[str], commands: Sequence[str], device: str) -> list[Published]:
    """In the order of `names`, which are jobs and tables."""
    entries = [each for each in JOBS if each.device == device and (not commands or each.command in commands)]
    known = [*(each.table for each in entries), "headline", *(each.job for each in entries)]
    names = output.chosen(names, list(dict.fromkeys(known)), f"the published tables and jobs on the {device} device")
    named = [each for name in names for each in entries if name in (each.table, each.job, each.headline and "headline")]
    return list(dict.fromkeys(named)) if names else entries


def run(args: argparse.Namespace, device: str) -> int:
    """Fails if a job that could run here is still due afterwards."""
    path = races.path_for(args.baselines, device)
    recorded, due, skipped = races.load(path), [], []
    for entry in _select(args.published, args.ops, device):
        if not (why := why_due(entry, recorded.get(entry.label))):
            print(f"{entry.label}: current", file=sys.stderr)
        elif obstacle := _why_not_here(entry):
            print(f"{entry.label}: {why}, and skipped since {obstacle}", file=sys.stderr)
            skipped.append(entry)
        else:
            print(f"{entry.label}: {why}, to be run", file=sys.stderr)
            due.append(entry)

    for command in dict.fromkeys(entry.command for entry in due):
        entrants = {entry.parse(): entry.contenders for entry in due if entry.command == command}
        record = races.recorder(args, command, device)
        if command == "training":
            result = training_race.run(entrants, device, record)
            print(training_race.format_result(result), end="\n\n")
        else:
            result = generation.run(entrants, device, args.jobs, record)
            print(generation.format_result(result), end="\n\n")
        for label, why in result["failed"].items():
            print(f"FAILED {label}: {why}")

    recorded = races.load(path)
    left = {entry.label: why for entry in due if (why := why_due(entry, recorded.get(entry.label)))}
    for label, why in left.items():
        print(f"FAILED {label}: {why}")
    print(f"published jobs: {len(due) - len(left)} recorded, {len(left)} failed, {len(skipped)} skipped")
    return int(bool(left))
