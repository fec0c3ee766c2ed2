"""What convolutions and delta rules add to the question of packed rows: a state that each sequence must have alone."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._models.assumptions import changed
from tilewright._models.attention import Attention
from tilewright._models.expressions import Path
from tilewright._models.mixer import MASK, Mixer, has_hub_kernels
from tilewright._models.padding_layout import boundaries_at
from tilewright._models.recognition.tokenwise import at, name_at
from tilewright._models.swapping import active_role, has_only_device_hook
from tilewright._runtime import scope
from tilewright._runtime.registry import PLAIN_TYPES
from tilewright._runtime.torch_internals import children_of, functorch_active

SEQUENCES = "seq_idx", "cu_seq_lens_q"  # transformers' keywords for rows that the caller has packed


def why_not_mixers(backbone: Any, paths: tuple[Path, ...]) -> str:
    """Empty if each of them would run on our ops."""
    layers = set()
    for path in paths:
        state = vars(module := at(backbone, path))
        if name := changed(module._tilewright_role.assumes, module):
            return f"{name_at(path)} runs stock code, since its {name} is wrapped or replaced"
        if skipped := [op for op in module._tilewright_role.ops(module) if op in state["_tilewright"].skip]:
            return f"{skipped[0]} is named in skip"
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
    if not isinstance(positions, Tensor) or any(options.get(name) is not None for name in (MASK, *SEQUENCES)):
        return {}
    if not (compiling := torch.compiler.is_compiling()) and not _has_values(positions):
        return {}
    batch, length = tokens.shape[:2]
    if positions.ndim == 3 and positions.shape[0] == 4:  # the text's, then an image's three
        positions = positions[0]
    if positions.shape not in ((1, length), (batch, length)):
        return {}
    restarts = (positions.diff() != 1).expand(batch, -1).to(tokens.device)
    if not (compiling or restarts.any()):
        return {}
    if why := _why_not_apart(backbone):
        scope.note(f"a state ran from one packed sequence into the next, as in the stock model, since {why}")
        return {}
    numbers = {"seq_idx": F.pad(restarts, (1, 0)).cumsum(1, dtype=torch.int32)}
    return numbers | {"cu_seq_lens_q": boundaries_at(restarts).int()} if batch == 1 else numbers


def _has_values(x: Tensor) -> bool:
    capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
    return type(x) in PLAIN_TYPES and not (x.is_meta or functorch_active() or capturing)


def _why_not_apart(backbone: Any) -> str:
    """The compiler follows this too."""
    paths, layers = [], backbone._tilewright_role.layers
    for number, layer in children_of(getattr(backbone, layers)).items():
        children = {name: each for name, each in children_of(layer).items() if each is not None}
        mixers = [name for name, each in children.items() if active_role(each, Mixer) is not None]
        if not mixers and all(active_role(each, Attention) is None for each in children.values()):
            return f"{layers}.{number} has no attention that is ours"
        for name in mixers:
            if not children[name]._tilewright_role.is_tokenwise:
                return f"{layers}.{number}.{name} may mix tokens in other ways"
            paths.append((layers, number, name))
    return why_not_mixers(backbone, tuple(paths))
