"""`tilewright bench training`: a whole training step, and generation, of a randomly initialised model."""

import argparse
import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

import tilewright as tw
from tilewright._tools import measure, output
from tilewright._tools.training_step import SMOLLM2, random_model, train

_LLAMA_1B = SMOLLM2 | {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_QWEN3_1_7B = _LLAMA_1B | {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "head_dim": 128,
}
_GEMMA3_1B = _LLAMA_1B | {
    "model_type": "gemma3_text",
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
}
# Four of the 48 layers of Qwen3-30B-A3B, with the router's loss.
_QWEN3_MOE = _QWEN3_1_7B | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "output_router_logits": True,
    "tie_word_embeddings": False,
}
# A config, and the batch's sequences and length.
SHAPES: dict[str, tuple[dict[str, Any], tuple[int, int]]] = {
    "smollm2": (SMOLLM2, (1, 512)),
    "llama": (_LLAMA_1B, (8, 2048)),
    "qwen3": (_QWEN3_1_7B, (4, 2048)),
    "gemma3": (_GEMMA3_1B, (4, 2048)),
    "qwen3-moe": (_QWEN3_MOE, (8, 2048)),
}
_NEW_TOKENS = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the training step")
    group.add_argument("--shape", choices=SHAPES, help="default: llama on a GPU, smollm2 on a CPU")
    group.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    group.add_argument("--steps", type=int, default=5, help="timed steps, after a first one (default: 5)")


@contextlib.contextmanager
def _prepared(name: str, model: Any) -> Iterator[Any]:
    """Sets the model up as this contender, and gives its clipping function."""
    modeling = sys.modules[type(model).__module__]
    stock_names = dict(vars(modeling))
    try:
        if name == "tilewright":
            tw.patch(model)
        elif name == "compile":
            model.compile()
        elif name == "liger":
            patches = importlib.import_module("liger_kernel.transformers.monkey_patch")
            patches.MODEL_TYPE_TO_APPLY_LIGER_FN[model.config.model_type](model=model)
        yield tw.clip_grad_norm_ if name == "tilewright" else torch.nn.utils.clip_grad_norm_
    finally:
        vars(modeling).update(stock_names)  # Liger replaces functions for the whole process


def _generation_rate(model: Any, prompt: torch.Tensor) -> float:
    options = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    model.eval()
    model.config.output_router_logits = False  # transformers' router loss cannot run on a cached step
    seconds = [measure.wall_seconds(lambda: model.generate(prompt, **options), prompt.device.type) for _ in range(3)]
    return _NEW_TOKENS / min(seconds[1:])


def _measure(name: str, shape: str, dtype: torch.dtype, device: str, steps: int) -> dict[str, Any]:
    config, batch = SHAPES[shape]
    model = random_model(config, device, dtype)
    batches = torch.randint(config["vocab_size"], (steps + 1, *batch), device=device)
    with _prepared(name, model) as clip:
        run = train(model, batches, clip)
        rate = None if name == "compile" else _generation_rate(model, batches[0, :1, :16])
    figures = {"seconds": run.step_seconds, "first_seconds": run.seconds[0], "peak_bytes": run.peak_bytes}
    return figures | {"last_loss": run.losses[-1], "generated_per_second": rate}


def run(args: argparse.Namespace, device: str) -> dict[str, Any]:
    if args.steps < 1:
        raise output.UsageError(f"--steps must be at least 1; got {args.steps}")
    shape = args.shape or ("llama" if device == "cuda" else "smollm2")
    result: dict[str, Any] = {
        "shape": shape,
        "batch": SHAPES[shape][1],
        "dtype": args.dtype,
        "steps": {},
        "skipped": {},
    }
    for name in ("eager", "tilewright", *(("liger", "compile") if device == "cuda" else ())):
        if name in args.without:
            continue
        print(f"training step: {name}", file=sys.stderr)
        try:
            result["steps"][name] = _measure(name, shape, getattr(torch, args.dtype), device, args.steps)
        except Exception as error:
            if name == "tilewright" or isinstance(error, output.UsageError):
                raise
            result["skipped"][name] = "not installed" if isinstance(error, ImportError) else output.first_line(error)
        gc.collect()
        torch.cuda.empty_cache()
    return result


def format_result(result: dict[str, Any]) -> str:
    steps = result["steps"]
    ours = steps.get("tilewright")
    rows = [
        (
            name,
            f"{step['seconds'] * 1e3:,.1f}",
            f"{step['seconds'] / ours['seconds']:.2f}×" if ours and step is not ours else "",
            output.size(step["peak_bytes"]),
            f"{step['first_seconds']:.1f}",
            f"{step['last_loss']:.3f}",
            f"{step['generated_per_second']:.1f}" if step["generated_per_second"] else "",
        )
        for name, step in steps.items()
    ]
    title = "{shape}, {dtype}, {batch[0]}×{batch[1]} tokens".format(**result)
    header = (title, "step, ms", "our speed", "peak memory", "first step, s", "last loss", "generate, tokens/s")
    return "\n".join(
        [output.table(header, rows), *(f"{name} skipped: {why}" for name, why in result["skipped"].items())]
    )
