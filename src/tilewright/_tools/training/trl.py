"""A job's steps, taken by TRL's `SFTTrainer`, `DPOTrainer` or `GRPOTrainer`."""

import importlib
import itertools
import random
import string
from pathlib import Path
from typing import Any

import tilewright as tw
from tilewright._tools import generation_loop
from tilewright._tools.training.fall_back import fall_back, promised_by
from tilewright._tools.training.jobs import GROUP, Job
from tilewright._tools.training.meter import Meter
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


def _grpo_rows(job: Job, steps: int) -> list[dict[str, Any]]:
    rng, count = random.Random(1), steps * job.rows // GROUP
    return [{"prompt": "".join(rng.choices(string.ascii_letters, k=rng.randint(64, 128)))} for _ in range(count)]


class _Rollouts:
    """GRPO's reward, which also counts each step's tokens, and the loop that its first rollouts ran in."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.tokens: list[int] = []
        self.figures: dict[str, Any] = {}

    def reward(self, prompts: list[str], completion_ids: list[list[int]], **unused: Any) -> list[float]:
        if [len(ids) for ids in completion_ids] != [self.job.reply] * self.job.rows:
            raise RuntimeError(f"the trainer's replies are not the job's {self.job.rows} of {self.job.reply} tokens")
        self.tokens.append(sum(map(len, prompts)) + sum(map(len, completion_ids)))
        return [float(sum(ids) % 7) for ids in completion_ids]

    def watch_first_step(self, trainer: Any) -> None:
        def first_step(*args: Any, **kwargs: Any) -> Any:
            del trainer.training_step
            seen = tw.explain(trainer.training_step, *args, **kwargs)
            why = generation_loop.fall_back(seen) or fall_back(seen, promised_by(self.job))
            self.figures = {"loop": generation_loop.loop_of(seen), "fall_back": why, "notes": seen.notes}
            return seen.result

        trainer.training_step = first_step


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
    rollouts, others = _Rollouts(job), {}
    if job.grpo:
        replies = {"max_completion_length": job.reply, "generation_kwargs": {"min_new_tokens": job.reply}}
        arguments = trl.GRPOConfig(**options, **replies, num_generations=GROUP, shuffle_dataset=False)
        kind, rows, others = trl.GRPOTrainer, _grpo_rows(job, meter.steps), {"reward_funcs": rollouts.reward}
    elif job.dpo:
        kind, arguments, rows = trl.DPOTrainer, trl.DPOConfig(**options, max_length=None), _dpo_rows(job, meter.steps)
    else:
        preparing = {"skip_prepare_dataset": tokenizer is None}  # Unsloth pads rows that it has not prepared itself
        arguments = trl.SFTConfig(**options, max_length=None, padding_free=job.flat, dataset_kwargs=preparing)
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
        **others,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if not job.grpo:
        _check_first_batch(trainer, job)
    elif ours:
        rollouts.watch_first_step(trainer)
    with meter.running():
        trainer.train()
    losses = [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]
    tokens = rollouts.tokens if job.grpo else [sum(lengths) for lengths in itertools.islice(job.lengths(), meter.steps)]
    figures = meter.figures(tokens, losses[-1]) | rollouts.figures
    if ours and not job.grpo:
        seen = tw.explain(trainer.training_step, trainer.model, next(iter(trainer.get_train_dataloader())))
        figures["fall_back"] = fall_back(seen, promised_by(job))
    return figures


def _check_first_batch(trainer: Any, job: Job) -> None:
    """A trainer that shuffled, cut, padded or relabelled the rows after all would be timed on another job."""
    batch, lengths = next(iter(trainer.get_train_dataloader())), next(job.lengths())
    shape, expected = tuple(batch["input_ids"].shape), (1, sum(lengths)) if job.flat else (job.rows, max(lengths))
    if shape != expected:
        raise RuntimeError(f"the trainer's first batch has shape {shape}, and the job's has {expected}")
    if job.sft and (batch["labels"] != -100).sum() > (next(job.batches())["labels"] != -100).sum():
        raise RuntimeError("the trainer's first batch has more labels than the job's")
