"""One training step of a language model, as the demo and the benchmark both run it."""

import functools
import gc
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from tilewright._tools import measure
from tilewright._tools.output import UsageError

SMOLLM2 = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}


def import_transformers() -> ModuleType:
    try:
        import transformers
    except ImportError as error:
        raise UsageError(
            "this needs transformers: install Tilewright with its hf extra, as in pip install '.[hf]'"
        ) from error
    transformers.logging.set_verbosity_error()
    return transformers


def random_model(shape: dict[str, Any], device: str, dtype: torch.dtype) -> Any:
    transformers = import_transformers()
    auto = transformers.AutoModelForImageTextToText if "vision_config" in shape else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device(device):
        return auto.from_config(transformers.AutoConfig.for_model(**shape), dtype=dtype)


@dataclass
class Run:
    tokens: int = 0  # a step
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int | None = None

    @property
    def step_seconds(self) -> float:
        """The median, without the first step, which compiles kernels and makes the optimizer's state."""
        return statistics.median(self.seconds[1:] or self.seconds)


def train(model: Any, batches: Iterable[torch.Tensor], clip: Callable[..., Any], learning_rate: float = 1e-4) -> Run:
    """A step for each batch of token ids: forward, backward, clipping and fused AdamW."""
    device, run = model.device.type, Run()
    parameters = list(model.train().parameters())
    optimizer = torch.optim.AdamW(parameters, lr=learning_rate, fused=True)
    losses = []

    def step(ids: torch.Tensor) -> None:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        clip(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    gc.collect()
    with measure.watch_memory(device) as memory:
        for ids in batches:
            run.tokens = ids.numel()
            run.seconds.append(measure.wall_seconds(functools.partial(step, ids), device))
    run.losses, run.peak_bytes = [loss.item() for loss in losses], memory.peak
    return run
