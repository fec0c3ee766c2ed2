"""What convolutions and delta rules add to the question of packed rows: a state that each sequence must have alone."""

from typing import Any

from tilewright._models.assumptions import changed
from tilewright._models.expressions import Path
from tilewright._models.mixer import has_hub_kernels
from tilewright._models.recognition.tokenwise import at, name_at
from tilewright._models.swapping import has_only_device_hook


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
