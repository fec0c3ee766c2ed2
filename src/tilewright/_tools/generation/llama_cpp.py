"""llama.cpp as a contender in `tilewright bench generation`. It is fed its tokens, and chooses none."""

import importlib
import math
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tilewright._tools.generation.jobs import GGUF_FORMATS, Job, Model

_ERROR = 4  # GGML_LOG_LEVEL_ERROR


class Setting(NamedTuple):
    flash_attention: bool
    cache: str


def gguf_format(model: Model) -> str | None:
    if not model.format:
        return "F32" if model.float32 else "BF16"
    alike = (name for name, options in GGUF_FORMATS.items() if options.items() <= vars(model).items())
    return next(map(str.upper, alike), None)


def why_not(job: Job, device: str) -> str | None:
    if device != "cpu":
        return "it is timed only on a CPU"
    if job.sample or job.model.lora or job.model.config["model_type"] not in ("llama", "qwen3"):
        return "it is timed only on dense Llama and Qwen3 shapes, without sample or lora"
    return None if gguf_format(job.model) else "its packed formats are q8_0 and q4_0"


def _head_dim(config: dict[str, Any]) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, mlp, head = config["hidden_size"], config["intermediate_size"], _head_dim(config)
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer: dict[str, tuple[int, ...]] = {"attn_q": (queries, hidden), "attn_output": (hidden, queries)}
    layer |= {"attn_k": (keys, hidden), "attn_v": (keys, hidden), "attn_norm": (hidden,), "ffn_norm": (hidden,)}
    layer |= {"ffn_gate": (mlp, hidden), "ffn_up": (mlp, hidden), "ffn_down": (hidden, mlp)}
    if config["model_type"] == "qwen3":
        layer |= {"attn_q_norm": (head,), "attn_k_norm": (head,)}
    tables = ["token_embd"] if config["tie_word_embeddings"] else ["token_embd", "output"]
    layers = {f"blk.{i}.{name}": shape for i in range(config["num_hidden_layers"]) for name, shape in layer.items()}
    return dict.fromkeys(tables, (config["vocab_size"], hidden)) | {"output_norm": (hidden,)} | layers


def write_gguf(model: Model, path: Path) -> int:
    """Random weights of the model's shape. Returns the bytes of those that a step reads."""
    gguf, numpy, config = importlib.import_module("gguf"), importlib.import_module("numpy"), model.config
    kind, writer = gguf.GGMLQuantizationType[gguf_format(model)], gguf.GGUFWriter(path, config["model_type"])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_head_dim(config))
    noise = 0.02 * torch.randn(8191, 32, generator=torch.Generator().manual_seed(0))
    blocks, read = gguf.quantize(noise.numpy(), kind), 0
    for name, shape in _shapes(config).items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", data := numpy.ones(shape, "float32"))
        else:
            data = numpy.resize(blocks, (math.prod(shape) // 32, blocks.shape[1])).reshape(shape[0], -1)
            writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
        read += data.nbytes * (name != "token_embd" or config["tie_word_embeddings"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return read


class LlamaCpp:
    """With its own defaults, which repack the weights for this CPU, and as many threads as PyTorch has."""

    def __init__(self, model: Model, folder: Path) -> None:
        self.library = library = importlib.import_module("llama_cpp")
        self._log = library.llama_log_callback(
            lambda level, text, _: level == _ERROR and sys.stderr.write(text.decode(errors="replace"))
        )
        library.llama_log_set(self._log, None)
        library.llama_backend_init()
        with tempfile.TemporaryDirectory(dir=folder) as temporary:  # a mapped file outlives its name
            path = Path(temporary, "model.gguf")
            self.weight_bytes = write_gguf(model, path)
            self.model = library.llama_model_load_from_file(bytes(path), library.llama_model_default_params())
        if not self.model:
            raise RuntimeError("llama.cpp could not load the model")
        self.config, self.context, self.batch = model.config, None, None

    def settings(self) -> list[Setting]:
        return [Setting(True, "F16"), Setting(False, "F16"), Setting(False, "F32")]

    def use(self, setting: Setting, job: Job) -> None:
        library = self.library
        if self.context:
            library.llama_free(self.context)
            library.llama_batch_free(self.batch)
        options = library.llama_context_default_params()
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.n_seq_max, options.flash_attn_type = job.rows, int(setting.flash_attention)
        options.n_ctx = options.n_batch = job.rows * max(256, job.prompt + job.long)
        options.type_k = options.type_v = getattr(library, f"GGML_TYPE_{setting.cache}")
        self.context = library.llama_init_from_model(self.model, options)
        if not self.context:
            raise RuntimeError(f"llama.cpp could not make a context for {job.rows} rows")
        self.batch = library.llama_batch_init(job.rows * job.prompt, 0, 1)

    def reply(self, job: Job, prompt: int, tokens: int) -> None:
        self.library.llama_memory_clear(self.library.llama_get_memory(self.context), False)
        self._decode(job.rows, range(prompt))
        for position in range(prompt, prompt + tokens - 1):
            self._decode(job.rows, range(position, position + 1))

    def _decode(self, rows: int, positions: range) -> None:
        batch: Any = self.batch
        batch.n_tokens = rows * len(positions)
        for i in range(batch.n_tokens):
            row, position = i // len(positions), positions[i % len(positions)]
            batch.token[i], batch.pos[i] = (row + position) % self.config["vocab_size"], position
            batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = 1, row, position == positions[-1]
        if status := self.library.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        self.library.llama_synchronize(self.context)

    def describe(self, job: Job) -> dict[str, Any]:
        token = 2 * self.config["num_hidden_layers"] * self.config["num_key_value_heads"] * _head_dim(self.config) * 2
        cached = job.context + (job.short + job.long - 1) / 2
        build = self.library.llama_print_system_info().decode()
        return {"loop": "llama.cpp's", "bytes": self.weight_bytes + job.rows * cached * token, "build": build}
