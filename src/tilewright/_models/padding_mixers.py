"""What convolutions and delta rules add to the question of packed rows: a state that each sequence must have alone."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._models import padding_layout
from tilewright._models.assumptions import changed
from tilewright._models.attention import Attention
from tilewright._models.expressions import Path
from tilewright._models.mixer import MASK, Mixer, has_hub_kernels
from tilewright._models.recognition.token_axes import per_token
from tilewright._models.recognition.tokenwise import RECURRENT_MASK, Follower, at, name_at, remembered
from tilewright._models.swapping import active_role, has_only_device_hook
from tilewright._runtime import scope
from tilewright._runtime.registry import PLAIN_TYPES
from tilewright._runtime.torch_internals import functorch_active

SEQUENCES = "seq_idx", "cu_seq_lens_q"  # transformers' keywords for rows that the caller has packed


def why_not_mixers(backbone: Any, paths: tuple[Path, ...]) -> str:
    """Empty if each of them would run on our ops."""
    layers = set()
    for path in paths:
        state = vars(module := at(backbone, path))
        if name := changed(module._tilewright_role.assumes, module):
            return f"{name_at(path)} runs stock code, since its {name} is wrapped or replaced"
        if skipped := state["_tilewright"].skip.intersection(module._tilewright_role.ops(module)):
            return f"{min(skipped)} is named in skip"
        if ("forward" in state and not has_only_device_hook(module)) or has_hub_kernels(module):
            return f"{name_at(path)} is wrapped, or calls Hub kernels"
        if "layer_idx" not in state or state["layer_idx"] in layers:
            return f"{name_at(path)} has no place of its own in a cache"
        layers.add(state["layer_idx"])
    return ""


def why_left_pads_count(backbone: Any, paths: tuple[Path, ...]) -> str:
    """Empty if, in the stock model, masked tokens before a row's first real one leave no state."""
    for path in paths:
        module = at(backbone, path)
        if not module._tilewright_role.skips_left_pads:
            return f"pads on the left may reach the state of {name_at(path)}"
        if any(name.rpartition(".")[2] == "bias" for name, _ in module.named_parameters()):
            return f"pads on the left reach the state of {name_at(path)} through a bias"
    return ""


def sequences_of(backbone: Any, options: dict[str, Any], tokens: Tensor) -> dict[str, Tensor]:
    """The keywords that tell the mixers where `position_ids` restart, in an uncached call that keeps its rows."""
    positions: Any = options.get("position_ids")
    if type(positions) not in PLAIN_TYPES or any(options.get(name) is not None for name in (MASK, *SEQUENCES)):
        return {}
    if positions.is_meta or functorch_active() or (positions.is_cuda and torch.cuda.is_current_stream_capturing()):
        return {}
    batch, length = tokens.shape[:2]
    positions = (
        positions[0] if positions.ndim == 3 and len(positions) == 4 else positions
    )  # the text's, then an image's
    if positions.shape not in ((1, length), (batch, length)):
        return {}
    if isinstance(layout := padding_layout.of_packed_rows(positions, batch, tokens.device), str):
        return {}
    paths = remembered(backbone, sequences_of, _follow_mixers)
    if why := paths if isinstance(paths, str) else why_not_mixers(backbone, paths):
        scope.note(f"a state ran from one packed sequence into the next, as in the stock model, since {why}")
        return {}
    numbers = F.pad(positions.diff() != 1, (1, 0)).cumsum(1, dtype=torch.int32).expand(batch, -1).to(tokens.device)
    return {"seq_idx": numbers} | ({"cu_seq_lens_q": layout.packing.boundaries} if batch == 1 else {})


def _follow_mixers(follower: Follower) -> tuple[Path, ...] | str:
    backbone: Any = follower.root
    if not inspect.unwrap(type(backbone).forward).__code__.co_flags & inspect.CO_VARKEYWORDS:
        return "the backbone takes no other keywords"
    for number, layer in getattr(backbone, layers := backbone._tilewright_role.layers).named_children():
        found = [name for name, each in layer.named_modules() if active_role(each, Mixer)]
        for name in found:
            follower.call((layers, number, *name.split(".")), (per_token(),), {MASK: RECURRENT_MASK})
        if not found and not any(active_role(each, Attention) for each in layer.modules()):
            return f"{layers}.{number} has no attention that is ours"
    return tuple(follower.mixers)
