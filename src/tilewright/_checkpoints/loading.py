"""`from_pretrained`: its arguments, the config and the model's class."""

import copy
import json
import os
import re
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import find_adapter_config_file

from tilewright._checkpoints import ties
from tilewright._checkpoints.files import Files
from tilewright._checkpoints.finding import read_json, weight_files
from tilewright._checkpoints.layouts import layout_of
from tilewright._checkpoints.quantizer import METHOD, Packing, Request
from tilewright._kernels.formats import NAMES
from tilewright._models.quantized import HEAD
from tilewright._models.quantized_model import quantize_model
from tilewright._ops.quantize import check_groups
from tilewright._runtime import checks

_OP = "from_pretrained"
_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_NOT_TAKEN = ("gguf_file", "state_dict", "distributed_config", "tp_plan", "tp_size", "device_mesh")
_IN_A_LAYER = re.compile(r"\.\d+\.")


def load(name: Any, packing: Packing, model_class: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' loading info."""
    _check_arguments(name, packing, model_class, kwargs)
    name, hub = os.fspath(name), {key: kwargs[key] for key in _HUB if key in kwargs}
    if find_adapter_config_file(name, **hub):
        raise ValueError(f"{_OP}: {name} holds an adapter. Load its base, and give that to PeftModel.from_pretrained")
    config = _config(name, hub, kwargs)
    _check_generation_config(Path(name, hub.get("subfolder") or "", "generation_config.json"))
    saved_as, is_chosen = config.architectures or [], model_class is not None
    model_class = model_class or _class_for(config, kwargs)
    with ExitStack() as stack:
        files = Files(weight_files(name, config, kwargs.get("variant"), hub), stack)
        if kwargs.get("quantization_config") is not None:  # the caller wants transformers' own quantizer
            return model_class.from_pretrained(name, config=config, output_loading_info=True, **kwargs)
        stored = _pop_quantization_config(config)
        layout = None if stored is None else layout_of(stored)
        if layout and packing.format:
            raise ValueError(f"{_OP}: quantize must be None, since {name} is quantized already; got {packing.format!r}")
        config.dtype = config.dtype or files.usual_dtype()
        kwargs.setdefault("use_kernels", False)  # the Hub's would take the modules that `patch` is about to
        kwargs["quantization_config"] = Request(METHOD, files, layout, packing)
        model, info = model_class.from_pretrained(name, config=config, output_loading_info=True, **kwargs)

    # transformers would make up values for these. Only a class of the caller's may have parts that are new.
    has_new_parts = is_chosen and type(model).__name__ not in saved_as
    if missing := sorted(key for key in info["missing_keys"] if not has_new_parts or _IN_A_LAYER.search(key)):
        raise ValueError(f"{_OP}: {missing[0]} is missing from the checkpoint{_and_more(missing)}")
    if ties.MARK in files.metadata:
        ties.tie_again(model)
    if packing.format:  # tied weights, and new ones
        quantize_model(model, **packing._asdict())
    if layout and layout.unrounded:
        what = " and ".join(sorted(layout.unrounded))
        effect = "The weights are the checkpoint's, but activations and the KV cache keep the model's dtype"
        warnings.warn(f"{_OP} does not apply quantization_config's {what}. {effect}", stacklevel=3)
    return model, info


def _and_more(names: list[str]) -> str:
    return f", and {len(names) - 1} more" if len(names) > 1 else ""


def _check_arguments(name: Any, packing: Packing, model_class: Any, kwargs: dict[str, Any]) -> None:
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"{_OP}: name_or_path must be a folder or a name on the Hub; got {checks.describe(name)}")
    if os.path.isfile(name):
        raise NotADirectoryError(f"{_OP}: name_or_path must be a folder or a name on the Hub; got the file {name}")
    if model_class is not None and not hasattr(model_class, "from_pretrained"):
        raise TypeError(f"{_OP}: model_class must be one of transformers' classes; got {model_class!r}")
    checks.one_of(_OP, "quantize", packing.format, (None, *NAMES))
    checks.one_of(_OP, "activations", packing.activations, (None, "int8"))
    if packing.format:
        check_groups(_OP, torch.empty(0, 0), packing.format, None, packing.group_size, packing.symmetric)
    elif (packing.group_size, packing.symmetric, packing.skip) != (None, True, (HEAD,)):
        raise ValueError(f"{_OP}: group_size, symmetric and skip need a format in quantize; got None")
    if kwargs.get("quantization_config") is not None and (packing.format or packing.activations):
        raise ValueError(f"{_OP}: quantization_config leaves packing to transformers, so it cannot go with quantize")
    for key in _NOT_TAKEN:
        if kwargs.get(key) is not None:
            raise ValueError(f"{_OP}: {key} is not supported. Load with transformers, and then call tw.patch")
    if kwargs.get("use_safetensors") is False:
        raise ValueError(f"{_OP}: use_safetensors cannot be False, since nothing is unpickled")
    kwargs["use_safetensors"] = True


def _config(name: str, hub: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """Takes from `kwargs` the keywords that override the config's values."""
    if isinstance(given := kwargs.pop("config", None), transformers.PreTrainedConfig):
        return copy.deepcopy(given)
    code = {key: kwargs[key] for key in ("trust_remote_code", "code_revision") if key in kwargs}
    others = {*_HUB, *code, "dtype", "torch_dtype", "quantization_config"}
    overrides = {key: value for key, value in kwargs.items() if key not in others}
    try:
        config, unused = transformers.AutoConfig.from_pretrained(
            given or name, return_unused_kwargs=True, **hub, **code, **overrides
        )
    except OSError as error:
        if isinstance(cause := error.__context__, json.JSONDecodeError | UnicodeDecodeError):
            raise OSError(f"{_OP}: the config.json of {given or name} is not JSON in UTF-8 ({cause})") from cause
        raise
    for key in overrides.keys() - unused.keys():
        del kwargs[key]
    return config


def _check_generation_config(path: Path) -> None:
    """transformers passes over one that it cannot parse, and the model then has other end tokens."""
    if path.is_file():
        try:
            read_json(path)
        except ValueError as error:
            warnings.warn(f"{error}, so generate takes its defaults from config.json", stacklevel=4)


def _class_for(config: Any, kwargs: dict[str, Any]) -> Any:
    """The one that the checkpoint names, or the auto class that finds it in the checkpoint's own code."""
    names = config.architectures or ()
    auto_map = getattr(config, "auto_map", None) if kwargs.get("trust_remote_code") else None
    if remote := {auto: path for auto, path in (auto_map or {}).items() if auto.startswith("AutoModel")}:
        fitting = [getattr(transformers, auto, None) for auto in remote if remote[auto].rpartition(".")[2] in names]
    else:
        kwargs.pop("code_revision", None)  # only an auto class takes it
        classes = (getattr(transformers, name, None) for name in names)
        fitting = [each for each in classes if getattr(each, "config_class", None) is type(config)]
    return next(filter(None, fitting), transformers.AutoModelForCausalLM)


def _pop_quantization_config(config: Any) -> Any:
    found = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config(decoder=True))]
    return next((each for each in found if each is not None), None)
