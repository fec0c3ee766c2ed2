"""The model types of the installed transformers, and the class that stands for each."""

import enum
import functools
from typing import Any

import transformers
from transformers.models.auto import modeling_auto as auto


class Kind(str, enum.Enum):
    LANGUAGE = "language"
    IMAGE_TEXT = "image-text"
    ENCODER_DECODER = "encoder-decoder"
    AUDIO_TEXT = "audio-text"  # given text alone
    ENCODER = "encoder"
    PART = "part"  # of a larger model, and without a head


# What transformers' lists of language models leave out, or file under another kind.
_OTHERS = {
    "vit": (Kind.ENCODER, "ViTForImageClassification"),
    "siglip": (Kind.ENCODER, "SiglipModel"),
    "clip": (Kind.ENCODER, "CLIPModel"),
    "whisper": (Kind.ENCODER_DECODER, "WhisperForConditionalGeneration"),
    "mistral4": (Kind.LANGUAGE, "Mistral4ForCausalLM"),
    "mllama_text_model": (Kind.LANGUAGE, "MllamaForCausalLM"),
    "pixtral": (Kind.PART, "PixtralVisionModel"),
    "qwen2_vl_text": (Kind.PART, "Qwen2VLTextModel"),
    "qwen2_5_vl_text": (Kind.PART, "Qwen2_5_VLTextModel"),
    "qwen3_vl_text": (Kind.PART, "Qwen3VLTextModel"),
    "qwen3_vl_moe_text": (Kind.PART, "Qwen3VLMoeTextModel"),
}


@functools.cache
def _classes() -> dict[str, tuple[Kind, str]]:
    """A type in several lists takes the last, which is the model as it is used: BERT is no decoder."""
    found: dict[str, tuple[Kind, str]] = {}
    for kind, names in [
        (Kind.LANGUAGE, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        (Kind.ENCODER, auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
        (Kind.ENCODER_DECODER, auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
        (Kind.IMAGE_TEXT, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    ]:
        found |= {model_type: (kind, name) for model_type, name in names.items()}
    for model_type, (kind, name) in found.items():
        if kind is Kind.ENCODER_DECODER and "text_config" in transformers.CONFIG_MAPPING[model_type].sub_configs:
            found[model_type] = Kind.AUDIO_TEXT, name
    return dict(sorted((found | _OTHERS).items()))


def kinds() -> dict[str, Kind]:
    return {model_type: kind for model_type, (kind, _) in _classes().items()}


def model_class(model_type: str) -> Any:
    return getattr(transformers, _classes()[model_type][1])
