"""Prints SmolLM2's loss and size with its decoder layers' matrices in each low-precision format.

The embedding, which is also the output layer, and the norms stay in bfloat16. Needs `pip install tilewright[hf]`.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright as tw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = [
    *("fp8_e4m3", "fp8_e5m2", "fp8_e4m3fnuz", "fp8_e5m2fnuz", "mxfp8"),
    *("fp6_e2m3", "fp6_e3m2", "mxfp6"),
    *("fp4_e2m1", "nvfp4", "mxfp4"),
]
TEXT = (
    "Rivers begin as rain or melting snow in high ground. Small streams join to form larger ones, and the water cuts "
    "a valley as it runs downhill. Where the land is flat, a river slows down and drops the sand and mud that it has "
    "carried, which makes the soil along its banks good for farming. Many of the world's oldest cities were built "
    "beside rivers, because people needed fresh water to drink and an easy way to move heavy goods. When a river "
    "reaches the sea, it often splits into many channels and forms a delta."
)


@torch.no_grad()
def measure(model: Any, tokens: Tensor, format: str | None) -> tuple[float, int]:
    """The loss on `tokens` and the bytes of the weights, in `format` or else in bfloat16. The model is not changed."""
    replaced, size = {}, 0
    for name, weight in model.named_parameters():
        if format and ".layers." in name and weight.ndim == 2:
            packed = tw.quantize(weight, format)
            replaced[name] = tw.dequantize(packed, weight.dtype)
            size += packed.nbytes
        else:
            size += 2 * weight.numel()
    logits = torch.func.functional_call(model, replaced, (tokens[None],)).logits[0]
    return tw.cross_entropy(logits[:-1], tokens[1:]).item(), size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a file to score the first 1,024 tokens of, instead of a paragraph")
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    text = options.text.read_text() if options.text else TEXT
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(text)[:1024], device=options.device)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(options.device)
    print(f"{'format':14}{'loss':>7}{'MiB':>8}")
    for format in (None, *options.formats):
        loss, size = measure(model, tokens, format)
        print(f"{format or 'bfloat16':14}{loss:7.3f}{size / 2**20:8.1f}")


if __name__ == "__main__":
    main()
