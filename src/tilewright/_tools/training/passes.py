"""Jobs on models that are no language models. They time the model's own pass, so that no optimizer hides a loss."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright._tools.training.fall_back import fall_back
from tilewright._tools.training.meter import Meter
from tilewright._tools.training_step import import_transformers

Inputs = dict[str, Tensor]
_WORDS, _REPLY = 100, 128  # the ids in use, and a decoder's tokens


def _classes(rows: int) -> Inputs:
    return {"labels": torch.arange(rows) % 2}


def _replies(rows: int) -> Inputs:
    return {"labels": torch.randint(_WORDS, (rows, _REPLY))}


def _texts(rows: int, longest: int) -> Inputs:
    """Padded, from random lengths of an eighth of the longest and up."""
    mask = torch.arange(longest) < torch.randint(longest // 8, longest + 1, (rows, 1))
    return {"input_ids": torch.randint(_WORDS, (rows, longest)), "attention_mask": mask.long()}


@dataclass(frozen=True)
class Pass:
    """Forward and backward of a transformers model, or with `method` the forward alone of a diffusers model."""

    kind: str
    config: dict[str, Any]
    rows: int
    inputs: Callable[[int], Inputs]
    method: str = ""


_WHISPER_BASE = {"d_model": 512} | {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in (("layers", 6), ("attention_heads", 8), ("ffn_dim", 2048))
}
_STABLE_DIFFUSION_VAE = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
}
# The configs' defaults are ModernBERT-base, BERT-base, T5-small and ViT-base.
PASSES = {
    "modernbert": Pass("ModernBertForSequenceClassification", {}, 8, lambda n: _texts(n, 2048) | _classes(n)),
    "bert": Pass("BertForSequenceClassification", {}, 32, lambda n: _texts(n, 512) | _classes(n)),
    "t5": Pass("T5ForConditionalGeneration", {"decoder_start_token_id": 0}, 16, lambda n: _texts(n, 512) | _replies(n)),
    "vit": Pass(
        "ViTForImageClassification", {}, 64, lambda n: {"pixel_values": torch.randn(n, 3, 224, 224)} | _classes(n)
    ),
    "whisper": Pass(
        "WhisperForConditionalGeneration",
        _WHISPER_BASE,
        16,
        lambda n: {"input_features": torch.randn(n, 80, 3000)} | _replies(n),
    ),
    "unet": Pass(
        "UNet2DConditionModel",
        {"cross_attention_dim": 768},
        8,
        lambda n: {
            "sample": torch.randn(n, 4, 64, 64),
            "timestep": torch.randint(1000, (n,)),
            "encoder_hidden_states": torch.randn(n, 77, 768),
        },
        "__call__",
    ),
    "vae": Pass("AutoencoderKL", _STABLE_DIFFUSION_VAE, 2, lambda n: {"z": torch.randn(n, 4, 64, 64)}, "decode"),
}


def _model(job: Pass) -> Any:
    if job.method:
        return getattr(importlib.import_module("diffusers"), job.kind)(**job.config).eval()
    kind = getattr(import_transformers(), job.kind)
    return kind(kind.config_class(**job.config)).train()


def run(job: Pass, rows: int, dtype: torch.dtype, meter: Meter, *, ours: bool, channels_last: bool) -> dict[str, Any]:
    """Its tokens are its rows. A forward alone has no loss, so its output's mean square stands for one."""
    torch.manual_seed(0)
    inputs = {
        name: x.to(meter.device, dtype if x.is_floating_point() else None) for name, x in job.inputs(rows).items()
    }
    with torch.device(meter.device):
        model = _model(job).to(dtype)
    if channels_last:
        model.to(memory_format=torch.channels_last)
    if ours:
        tw.patch(model)

    def step() -> Tensor:
        if job.method:
            return getattr(model, job.method)(**inputs).sample
        loss = model(**inputs).loss
        loss.backward()
        return loss

    with torch.set_grad_enabled(not job.method):
        with meter.running():
            for _ in range(meter.steps):
                meter.begin()
                result = step()
                meter.end()
                model.zero_grad()
        last_loss = (result.float().square().mean() if job.method else result).item()
        figures = meter.figures([rows] * meter.steps, last_loss)
        if ours:
            figures["fall_back"] = fall_back(tw.explain(step), {"norm": ("norm",)})
    return figures
