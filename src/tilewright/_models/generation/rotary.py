"""Rotary tables for the step, from the model's own module."""

from typing import Any

import torch
from torch import Tensor


def why_no_tables(backbone: Any, first: int, last: int, columns: range) -> str:
    """Why one table cannot serve the steps whose largest positions run from `first` to `last`; empty if it can.

    `columns` has the widths of the padded sequences at those steps.
    """
    rotary = backbone.rotary_emb
    for layer_type, kind in _kinds(rotary).items():
        if "dynamic" in kind and last >= rotary.original_max_seq_len:
            return f"dynamic RoPE changes at each token past {rotary.original_max_seq_len}, and the reply may get there"
        if kind == "longrope":
            parameters = rotary.config.rope_parameters
            limit = (parameters[layer_type] if layer_type else parameters)["original_max_position_embeddings"]
            if first <= limit <= last or limit + 1 in columns:  # there Phi-3 runs the whole sequence again
                return f"LongRoPE changes its tables at {limit} tokens, and the reply may get there"
    return ""


def tables(backbone: Any, layers: int, positions: int, like: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each layer's (cos, sin), (positions, R / 2), rounded as for a hidden state `like`."""
    rotary, every = backbone.rotary_emb, torch.arange(positions, device=like.device).unsqueeze(0)
    of_layers = backbone.config.layer_types[:layers] if isinstance(rotary.rope_type, dict) else [None] * layers
    made = {}
    for layer_type in set(of_layers):
        cos, sin = rotary(like, every, layer_type) if layer_type else rotary(like, every)
        half = cos.shape[2] // 2  # the other is a copy
        made[layer_type] = cos[0, :, :half].contiguous(), sin[0, :, :half].contiguous()
    return [made[layer_type] for layer_type in of_layers]


def _kinds(rotary: Any) -> dict[Any, str]:
    return rotary.rope_type if isinstance(rotary.rope_type, dict) else {None: rotary.rope_type}
