"""What the report of `patch` says of LoRA, packed weights, dropped padding and `generate` in the model at hand."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from tilewright._models import padding
from tilewright._models.generation import methods
from tilewright._models.head import CausalLM, skips_logits
from tilewright._models.head_reading import read_call
from tilewright._models.layer import DecoderLayer
from tilewright._models.lora import is_lora
from tilewright._models.padding_backbone import Backbone
from tilewright._models.padding_obstacles import why_by_structure
from tilewright._models.projections import reading_inside
from tilewright._models.quantized import packed_weights, weights_to_quantize
from tilewright._models.quantized_bnb import is_four_bit, why_bitsandbytes_runs
from tilewright._models.recognition.backbones import find_parts
from tilewright._models.report import PatchReport
from tilewright._models.swapping import Settings, active_role

_PADDING = {
    "auto": "In training without logits, the layers leave out masked tokens that predict no label.",
    "drop": "In calls without a cache, the layers leave out masked tokens, and their hidden states are zeros.",
}
_CONSEQUENCES = (
    'Their router logits, keys and values are zeros. To run on every token, use tw.patch(model, padding="keep"). '
    "Under torch.compile the layers run on the padding too."
)


def add_notes(report: PatchReport, model: nn.Module, settings: Settings) -> None:
    """Once the model is patched. Only transformers' models get them."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not any(isinstance(each, modeling.PreTrainedModel) for each in model.modules()):
        return
    notes = [
        *_told("LoRA", lambda: _on_lora(report, model, settings)),
        *_told("packing", lambda: [_on_packing(model)]),
        *_told("dropped padding", lambda: _on_padding(report, model, settings)),
    ]
    if "generate" not in settings.skip:
        generating = [
            each for each in model.modules() if isinstance(each, modeling.PreTrainedModel) and hasattr(each, "generate")
        ]
        notes += _told("the fused decoding step", lambda: list(map(_on_generation, generating[:1])))
    report.notes += dict.fromkeys(filter(None, notes))


def _told(subject: str, notes: Callable[[], list[str]]) -> list[str]:
    try:
        return notes()
    except Exception as error:  # anyone's model, perhaps not yet fit to run. It is patched all the same
        return [f"We cannot tell whether {subject} applies ({type(error).__name__}: {error})."]


def _on_lora(report: PatchReport, model: nn.Module, settings: Settings) -> list[str]:
    if "lora" in settings.skip or not (count := _count_adapters(report, model)):
        return []
    # `explain` cannot say these: compiled code takes no notes, and a layer that is not ours runs no code of ours.
    limits = ["Under torch.compile, PEFT runs the adapters of layers in float8."] * bool(settings.precision)
    if "graphs" not in settings.skip and not any(active_role(each, DecoderLayer) for each in model.modules()):
        limits.append("Small batches with adapters do not run as graphs, since the layers are not like Llama's.")
    elif "graphs" not in settings.skip and any(map(is_lora, model.modules())):
        limits.append("Under torch.compile, small batches with adapters do not run as graphs.")
    return [count, " ".join(limits)]


def _count_adapters(report: PatchReport, model: nn.Module) -> str:
    if adapted := [
        path for path, each in model.named_modules() if hasattr(each, "lora_A") and hasattr(each, "base_layer")
    ]:
        ours = sum(
            is_lora(model.get_submodule(path)) and report.replaced.get(path, "").endswith(": lora_linear")
            for path in adapted
        )
        return f"LoRA runs on lora_linear in {ours} of {len(adapted)} adapted layers."
    linear = [each for each in model.modules() if isinstance(each, nn.Linear) or reading_inside(each)]
    ours = sum(map(_takes_our_adapters, linear))
    others = "; the others run a forward of their own" * (ours < len(linear))
    return f"LoRA would run on lora_linear in {ours} of {len(linear)} linear layers{others}." if linear else ""


def _takes_our_adapters(layer: nn.Module) -> bool:
    if reading_inside(layer) is None or "forward" in vars(layer):
        return False
    return not (is_four_bit(layer) and why_bitsandbytes_runs(layer))


def _on_packing(model: nn.Module) -> str:
    sizes = {name: each.numel() for name, each in model.named_parameters()}
    packed = list(packed_weights(model))
    share = sum(sizes.get(name, 0) for name in packed or weights_to_quantize(model)) / max(1, sum(sizes.values()))
    if packed:
        return f"{share:.0%} of the parameters are packed."
    return f"tw.quantize_model would pack {share:.0%} of the parameters."


def _on_padding(report: PatchReport, model: nn.Module, settings: Settings) -> list[str]:
    notes = []
    for path, module in model.named_modules():
        if active_role(module, Backbone) and path in report.replaced:
            if why := why_by_structure(module) or (_why_read(model, module) if settings.padding == "auto" else ""):
                report._replace(path, module, "runs on the padding too", "")
            notes.append(
                f"The layers run on the padding too, since {why}."
                if why
                else f"{_PADDING[settings.padding]} {_CONSEQUENCES}"
            )
    whys = (each for each in map(find_parts, model.modules()) if isinstance(each, str))
    return notes or [f"The layers run on the padding too, since {next(whys, 'they are in no causal backbone')}."]


def _why_read(model: nn.Module, backbone: nn.Module) -> str:
    """Why a training call needs the masked tokens' hidden states."""
    for each in model.modules():
        if (role := active_role(each, CausalLM)) and backbone in each.modules():
            if not read_call(each, role.head, dict.fromkeys(("input_ids", "attention_mask", "labels"), ...)).only_loss:
                return f"{type(each).__name__} may read more of the hidden states than a next-token loss does"
            if not skips_logits(each):
                return "a training call computes the full logits"
            return padding.why_more_is_read(each, backbone)
    return ""


def _on_generation(model: Any) -> str:
    if active_role(model, CausalLM) is None:
        return "generate calls the model's forward for each token, since that forward is not patched."
    return methods.note_on(model)
