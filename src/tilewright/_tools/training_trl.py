"""A job's steps, taken by TRL's `SFTTrainer` or `DPOTrainer`."""

import importlib
import itertools
import random
import string
from pathlib import Path
from typing import Any

import tilewright as tw
from tilewright._tools.training_jobs import Job
from tilewright._tools.training_meter import Meter
from tilewright._tools.training_step import import_transformers
from tilewright.hf import TrainerMixin


def byte_tokenizer() -> Any:
    """A token for each byte, made with no download."""
    tokenizers = importlib.import_module("tokenizers")
    bytewise = tokenizers.pre_tokenizers.ByteLevel
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    vocabulary = {token: i for i, token in enumerate([*special.values(), *sorted(bytewise.alphabet())])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = bytewise(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    return import_transformers().PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def _sft_rows(job: Job, steps: int) -> list[dict[str, Any]]:
    return [
        {"input_ids": ids[mask].tolist(), "labels": labels[mask].tolist()}
        for batch in itertools.islice(job.batches(), steps)
        for ids, labels, mask in zip(batch["input_ids"], batch["labels"], batch["attention_mask"].bool(), strict=True)
    ]


def _dpo_rows(job: Job, steps: int) -> list[dict[str, Any]]:
    """Pairs of the job's lengths, with the end token that TRL adds. Half of the shorter one is the prompt."""
    rng, rows = random.Random(1), []
    for lengths in itertools.islice(job.lengths(), steps):
        for chosen, rejected in zip(lengths[::2], lengths[1::2], strict=True):
            prompt = min(chosen, rejected) // 2
            sizes = {"prompt": prompt, "chosen": chosen - prompt - 1, "rejected": rejected - prompt - 1}
            rows.append({name: "".join(rng.choices(string.ascii_letters, k=size)) for name, size in sizes.items()})
    return rows


def train(
    job: Job, model: Any, adapters: Any, tokenizer: Any, meter: Meter, folder: Path, *, ours: bool
) -> dict[str, Any]:
    transformers = import_transformers()
    trl, datasets = importlib.import_module("trl"), importlib.import_module("datasets")
    datasets.disable_progress_bars()
    options = {
        "output_dir": str(folder / "trainer"),
        "per_device_train_batch_size": job.rows // 2 if job.dpo else job.rows,
        "gradient_accumulation_steps": 1,
        "max_steps": meter.steps,
        "max_length": None,
        "train_sampling_strategy": "sequential",
        "optim": "adamw_torch_fused",
        "learning_rate": 1e-5,
        "max_grad_norm": 1.0,
        "bf16": not job.float32,
        "use_cpu": meter.device == "cpu",
        "gradient_checkpointing": job.ckpt,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if job.dpo:
        kind, arguments, rows = trl.DPOTrainer, trl.DPOConfig(**options), _dpo_rows(job, meter.steps)
    else:
        preparing = {"skip_prepare_dataset": tokenizer is None}  # Unsloth pads rows that it has not prepared itself
        arguments = trl.SFTConfig(**options, padding_free=job.flat, dataset_kwargs=preparing)
        kind, rows = trl.SFTTrainer, _sft_rows(job, meter.steps)
    if ours:
        tw.patch(model)
        kind = type(kind.__name__, (TrainerMixin, kind), {})

    class Timer(transformers.TrainerCallback):  # type: ignore[name-defined]
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            meter.begin()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            meter.end()

    trainer = kind(
        model=model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer or byte_tokenizer(),
        peft_config=adapters,
        callbacks=[Timer()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    lengths = list(itertools.islice(job.lengths(), meter.steps))
    _check_first_batch(trainer, job)
    with meter.running():
        trainer.train()
    losses = [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]
    return meter.figures(list(map(sum, lengths)), losses[-1])


def _check_first_batch(trainer: Any, job: Job) -> None:
    """A trainer that shuffled, cut, padded or relabelled the rows after all would be timed on another job."""
    batch, lengths = next(iter(trainer.get_train_dataloader())), next(job.lengths())
    shape, expected = tuple(batch["input_ids"].shape), (1, sum(lengths)) if job.flat else (job.rows, max(lengths))
    if shape != expected:
        raise RuntimeError(f"the trainer's first batch has shape {shape}, and the job's has {expected}")
    if job.sft and (batch["labels"] != -100).sum() > (next(job.batches())["labels"] != -100).sum():
        raise RuntimeError("the trainer's first batch has more labels than the job's")
