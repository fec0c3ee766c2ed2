"""One contender's run of one job. Liger and Unsloth change transformers for good, so each needs its own process."""

import dataclasses
import importlib
import itertools
import os
import types
from pathlib import Path
from typing import Any

import torch

import tilewright as tw
from tilewright._tools import workers
from tilewright._tools.training import delta_nets, passes, trl
from tilewright._tools.training.fall_back import fall_back, promised_by
from tilewright._tools.training.jobs import LONGEST_BATCH, Job
from tilewright._tools.training.meter import Meter
from tilewright._tools.training.passes import PASSES
from tilewright._tools.training_step import import_transformers, random_model, updater

_UNSLOTH_ENVIRONMENT = {"UNSLOTH_DISABLE_STATISTICS": "1", "UNSLOTH_AUTO_INSTALL": "0", "HF_HUB_OFFLINE": "1"}


def takes(name: str, job: Job) -> bool:
    if job.shape in PASSES:
        return name in ("eager", "tilewright")
    if name.startswith("unsloth") and job.images:
        return False
    if name == "unsloth-trainer":  # its padding-free mode, which only its trainer reaches
        return job.lora and job.varied and not job.dpo
    if name == "unsloth":
        return job.lora and not job.grpo
    if name == "torchao":
        return job.float8 and not (job.lora or job.images)
    return not (name.startswith(("liger", "compile")) and job.trl)


def loads_from_disk(name: str, job: Job) -> bool:
    return name.startswith("unsloth") or (job.nf4 and not (job.packed and name == "tilewright"))


def save_model(job: Job, device: str, folder: Path) -> None:
    if not (folder / job.shape).exists():
        random_model(job.config, device, job.dtype).save_pretrained(folder / job.shape)
        trl.byte_tokenizer().save_pretrained(folder / job.shape)


def import_libraries(name: str, folder: Path) -> None:
    """The slow part of a process's start, which all the contenders can do side by side."""
    if name.startswith("unsloth"):
        _import_unsloth(folder)
    import_transformers()
    importlib.import_module("transformers.models.llama.modeling_llama")


def run_job(name: str, job: Job, device: str, folder: Path) -> dict[str, Any]:
    if job.cold:
        workers.empty_compiler_caches(folder)
    warm_up = 1 if device == "cpu" or job.grpo else 6 if job.varied else 2
    meter = Meter(device, warm_up, job.steps)
    if job.shape in PASSES:
        options = {"ours": name == "tilewright", "channels_last": job.channels_last}
        return passes.run(PASSES[job.shape], job.rows, job.dtype, meter, **options)
    if name == "unsloth-trainer":
        job = dataclasses.replace(job, sft=True, flat=True)
    if name in ("compile", "torchao"):
        torch.compiler.reset()  # or the last job's other sizes would make this one's dynamic, and slower
    adapters = tokenizer = None
    if name.startswith("unsloth"):
        model, tokenizer = _unsloth_model(job, folder)
    else:
        model, adapters = _model(name, job, device, folder)
    said = {"delta_nets": how} if (how := delta_nets.prepare(name, model)) else {}
    if job.trl:
        return trl.train(job, model, adapters, tokenizer, meter, folder, ours=name == "tilewright") | said
    if adapters is not None:
        with torch.device(device):
            model = importlib.import_module("peft").get_peft_model(model, adapters)
    if name == "tilewright":
        tw.patch(model, precision="float8" if job.float8 else None)
    elif name == "torchao":
        _use_torchao(job, model)
    return _train(name, job, model, meter) | said


def _use_torchao(job: Job, model: Any) -> None:
    """Its fastest recipe, with one scale a tensor. Compiled by regions, so that like layers share one compilation."""
    float8, head = importlib.import_module("torchao.float8"), model.get_output_embeddings()

    def converts(linear: Any, name: str) -> bool:
        return linear is not head and linear.in_features % 16 == linear.out_features % 16 == 0

    config = float8.Float8LinearConfig(pad_inner_dim=job.varied)  # its products need multiples of 16 tokens too
    float8.convert_to_float8_training(model, module_filter_fn=converts, config=config)
    decoder = model.get_decoder()
    for region in (*decoder.layers, decoder.norm):
        region.compile()
    model.loss_function = torch.compile(model.loss_function)


def _import_unsloth(folder: Path) -> Any:
    """Before transformers, as it asks."""
    os.environ.update(_UNSLOTH_ENVIRONMENT)
    os.chdir(folder)  # it writes a cache where it runs
    return importlib.import_module("unsloth")


def _unsloth_model(job: Job, folder: Path) -> tuple[Any, Any]:
    unsloth = _import_unsloth(folder).FastLanguageModel
    loading = {"max_seq_length": LONGEST_BATCH, "dtype": job.dtype, "load_in_4bit": job.nf4}
    model, tokenizer = unsloth.from_pretrained(str(folder / job.shape), **loading)
    adapters = {"r": job.rank, "lora_alpha": job.rank, "lora_dropout": job.dropout}
    return unsloth.get_peft_model(model, **adapters, use_gradient_checkpointing=job.ckpt and "unsloth"), tokenizer


def _bitsandbytes_model(job: Job, device: str, folder: Path) -> Any:
    transformers = import_transformers()
    scheme = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=job.dtype
    )
    loading = {"dtype": job.dtype, "device_map": device, "quantization_config": scheme}
    return transformers.AutoModelForCausalLM.from_pretrained(folder / job.shape, **loading)


def _model(name: str, job: Job, device: str, folder: Path) -> tuple[Any, Any]:
    """The base model, and PEFT's config if it is to get adapters."""
    if name.startswith("liger"):
        patches = importlib.import_module("liger_kernel.transformers.monkey_patch")
        # Its fused loss cuts a large vocabulary's few tokens into slivers, and is then the slower of the two.
        loss = {"fused_linear_cross_entropy": False, "cross_entropy": True} if name == "liger-logits" else {}
        patches.MODEL_TYPE_TO_APPLY_LIGER_FN[job.config["model_type"]](**loss)
    if loads_from_disk(name, job):
        model = _bitsandbytes_model(job, device, folder)
    else:
        model = random_model(job.config, device, job.dtype)
        if name.startswith("liger") and job.images:
            _more_of_liger(model, patches)
        if job.nf4:
            tw.quantize_model(model, "nf4")
    if job.ckpt and not job.trl:  # a trainer does this itself
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable({"use_reentrant": False})
    if not job.lora:
        return model, None
    torch.manual_seed(0)  # the same adapters, however the model was made
    return model, lora_config(job.rank, job.dropout)


def _more_of_liger(model: Any, patches: Any) -> None:
    """Liger's patch of Qwen3-VL leaves the MLPs and the tower's norms, though it has kernels for both."""
    for layer in model.get_decoder().layers:
        layer.mlp.forward = types.MethodType(patches.LigerSwiGLUMLP.forward, layer.mlp)
    for norm in model.modules():
        if isinstance(norm, torch.nn.LayerNorm):
            vars(norm).update(variance_epsilon=norm.eps, forward=types.MethodType(patches.LigerLayerNorm.forward, norm))


def lora_config(rank: int, dropout: float = 0.0) -> Any:
    adapters = {"r": rank, "lora_alpha": rank, "lora_dropout": dropout, "target_modules": "all-linear"}
    return importlib.import_module("peft").LoraConfig(**adapters)


def _inputs(job: Job, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    ids, mask, labels = batch["input_ids"], batch["attention_mask"].bool(), batch["labels"]
    if not job.flat:
        return {name: x for name, x in batch.items() if job.varied or name != "attention_mask"}
    padded = {"input_ids": ids, "labels": labels, "position_ids": mask.cumsum(1) - 1}
    return {name: x[mask].unsqueeze(0) for name, x in padded.items()}


def _train(name: str, job: Job, model: Any, meter: Meter) -> dict[str, Any]:
    """Forward, backward, clipping and AdamW. PEFT's adapters are float32, so those jobs run under autocast."""
    clip = None if name == "tilewright" else torch.nn.utils.clip_grad_norm_
    update = updater(model.train(), clip, 1e-5, 8 if job.adam8 else None)
    forward, tokens = torch.compile(model) if name == "compile" else model, []

    def forward_and_backward(inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        with torch.autocast(meter.device, torch.bfloat16, enabled=job.lora and not job.float32):
            loss = forward(**inputs).loss
        loss.backward()
        return loss

    with meter.running():
        for batch in itertools.islice(job.batches(), meter.steps):
            tokens.append(int(batch["attention_mask"].sum()))
            inputs = {key: x.to(meter.device) for key, x in _inputs(job, batch).items()}
            meter.begin()
            loss = forward_and_backward(inputs)
            update()
            meter.end()
    figures = meter.figures(tokens, loss.item())
    if name == "tilewright":
        figures["fall_back"] = fall_back(tw.explain(forward_and_backward, inputs), promised_by(job))
    return figures
