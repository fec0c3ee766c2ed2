"""`save_pretrained` for a model with packed weights."""

import copy
import inspect
import os
import re
import tempfile
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.quantizers import HfQuantizer

from tilewright._checkpoints import ties
from tilewright._checkpoints.layouts import bitsandbytes, compressed_tensors, gpt_oss
from tilewright._checkpoints.layouts.layout import Layer, Written
from tilewright._checkpoints.rows import Rows
from tilewright._models.quantized import along_k
from tilewright._models.quantized_weight import PackedWeight

_OP = "save_pretrained"
_THEIR_METHOD = PreTrainedModel.save_pretrained
_LAYER = re.compile(r".*?\.\d+\.|")  # the start of a name, up to its first number


class SavePretrained:
    """Stands in for one model's method. Models that were saved whole name this class.

    It holds the model weakly, so that `del model` frees it. `twin` shares its modules, for a call that outlives it.
    """

    def __init__(self, model: Any, twin: Any) -> None:
        self.model, self.twin = weakref.ref(model), twin

    @classmethod
    def install(cls, model: Any) -> None:
        vars(model).pop("save_pretrained", None)
        model.save_pretrained = cls(model, copy.copy(model))

    def __reduce__(self) -> tuple[Any, ...]:
        return SavePretrained, (self.model(), self.twin)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        model = self.twin if (model := self.model()) is None else model
        stock = type(model).save_pretrained
        names = _positional_names(stock)
        named = dict(zip(names, args, strict=False)) | kwargs
        state = dict(named.get("state_dict") or model.state_dict())
        is_ours = not getattr(model, "_hf_peft_config_loaded", False) and any(map(_is_packed, state.values()))
        if not is_ours or names[0] not in named:
            return stock(model, *args, **kwargs)
        # The model itself stays as it is, whatever happens.
        twin = copy.copy(model)
        twin.config, twin._weight_conversions = copy.deepcopy(model.config), None
        metadata = ties.untie(twin, state)
        written = _write(twin, state)
        written.metadata.update(metadata)
        # All goes through the twin, since a class's own method may not pass arguments on. The names are converted.
        twin.config.quantization_config, twin.hf_quantizer = written.config, _Writer(written)
        twin._weight_conversions = []
        with _all_or_nothing(Path(named[names[0]]), named.get("variant")) as folder:
            kwargs.pop(names[0], None)
            stock(twin, str(folder), *args[1:], **kwargs)


def _positional_names(method: Any) -> list[str]:
    """The directory's is first. What a class's own method takes as `*args` has transformers' names."""
    own, theirs = (inspect.getfullargspec(inspect.unwrap(each)).args[1:] for each in (method, _THEIR_METHOD))
    return own + [name for name in theirs[1:] if name not in own] if own else theirs


class _Writer(HfQuantizer):
    is_trainable = True

    def __init__(self, written: Written) -> None:
        self.written = written

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        return self.written.tensors, self.written.metadata


def _is_packed(tensor: Any) -> bool:
    return isinstance(tensor, PackedWeight)


def _write(model: Any, state: dict[str, Any]) -> Written:
    """Every tensor under the checkpoint's name for it, and the `quantization_config`."""
    for name in model._keys_to_ignore_on_save or ():
        state.pop(name, None)
    packed = {name: state.pop(name) for name in list(state) if _is_packed(state[name])}
    for name, tensor in (state | packed).items():
        if getattr(tensor, "is_meta", False):
            raise ValueError(f"{_OP}: {name} is offloaded or on the meta device. Nothing was written")
        if ".base_layer." in name:
            raise ValueError(f"{_OP}: {name} is under an adapter. Save PEFT's model, or unload() it first")
    layers = list(_layers(model, packed))
    matrices = [name for name, tensor in state.items() if getattr(tensor, "ndim", 0) == 2]
    tensors = revert_weight_conversion(model, remove_tied_weights_from_state_dict(state, model))
    matrices += [name for name, tensor in tensors.items() if getattr(tensor, "ndim", 0) == 2]
    dense = sorted({name.removesuffix(".weight") for name in matrices if name.endswith(".weight")})
    for layer in layers:
        if layer.stem + ".weight" in tensors:
            raise layer.refuse("a checkpoint joins it with a weight that is not packed")
    forms = {(layer.kind, layer.q.format) for layer in layers}
    if any(format == "nf4" for _, format in forms):
        written = bitsandbytes.write(layers, dense, model.dtype)
    elif model.config.model_type == "gpt_oss" and forms <= {("stack", "mxfp4")}:
        written = gpt_oss.write(layers, dense)
    else:
        written = compressed_tensors.write(layers, dense)
        if ("expert", "nvfp4") in forms:
            problem = "transformers' own loader leaves out the global scale of NVFP4 experts, and gets wrong values"
            warnings.warn(f"{_OP}: {problem}. Load this checkpoint with tw.from_pretrained", stacklevel=3)
    return written._replace(tensors=tensors | written.tensors)


def _layers(model: Any, packed: Mapping[str, PackedWeight]) -> Iterator[Layer]:
    neighbours: dict[str, dict[str, Any]] = defaultdict(dict)  # a checkpoint joins only those of one layer
    seen = set()
    for name, weight in packed.items():
        shared = weight.codes.data_ptr() in seen  # it is written under each name, which safetensors needs a copy for
        seen.add(weight.codes.data_ptr())
        neighbours[_LAYER.findall(name)[0]][name] = (weight.clone() if shared else weight).quantized()  # type: ignore[attr-defined]
    for weights in neighbours.values():
        rows = Rows(_OP, {name: q.cpu() for name, q in weights.items()})
        labelled = {name: along_k(model, name, labels) for name, labels in rows.labels().items()}
        for key, labels in revert_weight_conversion(model, labelled).items():
            name, stem = rows.owner(labels), key.removesuffix(".weight")
            path, kind = name.rpartition(".")[0], _kind(model, name, labels)
            q = rows.follow(key, along_k(model, name, labels) if kind in ("stack", "Conv1D") else labels)
            layer = Layer(stem, stem if kind == "expert" else path, kind, weights[name])
            if q is None:
                raise layer.refuse("its checkpoints hold it with the columns rearranged")
            scales = [part.float() for part in (q.scale, q.block_scales) if part is not None]
            if not all(part.isfinite().all() for part in scales):
                raise layer.refuse("its scales are not finite")
            if q.block_scales is not None and q.format != "nvfp4" and (q.scale != 1).any():
                raise layer.refuse("no layout has a scale for the tensor above those of its groups")
            yield layer._replace(q=q)


def _kind(model: Any, name: str, labels: Tensor) -> str:
    module = model.get_submodule(name.rpartition(".")[0])
    if model.get_parameter(name).ndim == 3:
        return "stack" if labels.ndim == 3 else "expert"
    return "Linear" if isinstance(module, nn.Linear) else "Embedding" if isinstance(module, nn.Embedding) else "Conv1D"


@contextmanager
def _all_or_nothing(folder: Path, variant: str | None) -> Iterator[Path]:
    """A place to write. Its files go to `folder` only once all are complete."""
    folder = folder.resolve()
    if folder.is_file():
        raise NotADirectoryError(f"{_OP}: save_directory must be a folder; got the file {folder}")
    nearest = next(each for each in (folder, *folder.parents) if each.is_dir())
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=nearest) as temporary:
        yield (staged := Path(temporary) / folder.name)
        if not (names := {path.name for path in staged.iterdir()}):  # another rank writes
            return
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            staged.rename(folder)
            return
        for name in names:
            os.replace(staged / name, folder / name)
        v = re.escape(f".{variant}" if variant else "")
        weights = re.compile(rf"model{v}(-\d{{5}}-of-\d{{5}})?\.safetensors|model\.safetensors\.index{v}\.json")
        for path in folder.iterdir():
            if weights.fullmatch(path.name) and path.name not in names:  # it would be loaded in place of ours
                path.unlink()
