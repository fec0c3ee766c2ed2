"""Which files hold a checkpoint's weights, in a folder or on the Hub."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from transformers.utils import cached_file
from transformers.utils.hub import cached_files


def weight_files(name: str, config: Any, variant: str | None, hub: dict[str, Any]) -> list[str]:
    """Those that transformers will choose. It would unpickle any that is not safetensors, so they are refused."""
    dotted = f".{variant}" if variant else ""
    usual = [f"model{dotted}.safetensors", f"model.safetensors.index{dotted}.json"]
    names = [explicit] if (explicit := getattr(config, "transformers_weights", None)) else usual
    for file in names:
        _check_name("transformers_weights", file, ".safetensors", ".json")
        if path := cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub):
            return _shards(name, path, hub) if file.endswith(".json") else [path]
    raise FileNotFoundError(
        f"from_pretrained: {name} has no {' or '.join(names)}. Pickles, such as pytorch_model.bin, are never read"
    )


def read_json(path: Path) -> Any:
    """As transformers does."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"from_pretrained: {path} is not JSON in UTF-8 ({error})") from error


def _shards(name: str, path: str, hub: dict[str, Any]) -> list[str]:
    index = read_json(Path(path))
    for key in ("weight_map", "metadata"):
        if not isinstance(index, dict) or not isinstance(index.get(key), dict):
            raise ValueError(f"from_pretrained: {path} must have a mapping called {key}")
    if not (places := index["weight_map"]):
        raise ValueError(f"from_pretrained: the weight_map of {path} is empty")
    for key, file in places.items():
        _check_name(f"the index's shard for {key}", file, ".safetensors")
    tensor_in = {file: key for key, file in places.items()}
    paths = cached_files(name, sorted(tensor_in), _raise_exceptions_for_missing_entries=False, **hub) or []
    for file, key in tensor_in.items():
        if not any(Path(path).match(file) for path in paths):
            raise FileNotFoundError(f"from_pretrained: {name} has no {file}, the shard that holds {key}")
    return paths


def _check_name(what: str, file: Any, *endings: str) -> None:
    if not isinstance(file, str) or not file.endswith(endings) or {"..", "/"} & set(PurePosixPath(file).parts):
        raise ValueError(f"from_pretrained: {what} must be a safetensors file inside the checkpoint; got {file!r}")
