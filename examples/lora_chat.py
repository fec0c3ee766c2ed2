"""Fine-tune SmolLM2 on a few chats with LoRA and TRL's SFTTrainer. Needs peft and trl.

python examples/lora_chat.py
"""

import tempfile
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import tilewright as tw
from tilewright.hf import TrainerMixin

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    ("What is the capital of France?", "Arr, that be Paris, matey!"),
    ("How many legs does a spider have? I counted six on the one in my bath.", "Arr, that be eight, matey!"),
    ("Name a fruit.", "Arr, that be the lime, matey, and it keeps the scurvy away!"),
    ("Which planet is closest to the Sun?", "Arr, that be Mercury, matey!"),
    ("What do bees make?", "Arr, that be honey, matey, and wax for the candles too!"),
    ("What colour do you get if you mix blue paint with yellow paint?", "Arr, that be green, matey!"),
    ("What is frozen water called?", "Arr, that be ice, matey!"),
    ("Which ocean is the largest?", "Arr, that be the Pacific, matey, and I have sailed it twice!"),
]


class Trainer(TrainerMixin, SFTTrainer):
    pass


def fine_tune(model: Any, tokenizer: Any, steps: int = 12, rows: int = 4, kind: type = Trainer) -> list[float]:
    """Trains on the answers only, and returns each step's loss."""
    data = [
        {"prompt": [{"role": "user", "content": question}], "completion": [{"role": "assistant", "content": answer}]}
        for question, answer in CHATS
    ]
    with tempfile.TemporaryDirectory() as folder:
        arguments = SFTConfig(
            folder,
            max_steps=steps,
            per_device_train_batch_size=rows,
            learning_rate=1e-3,
            bf16=False,
            use_cpu=model.device.type == "cpu",
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = kind(model, arguments, train_dataset=Dataset.from_list(data), processing_class=tokenizer)
        trainer.train()
    return [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]


def with_adapters(model: Any) -> Any:
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))


def main() -> None:
    device, tokenizer = "cuda" if torch.cuda.is_available() else "cpu", AutoTokenizer.from_pretrained(MODEL)
    model = with_adapters(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device))
    print(tw.patch(model))
    fine_tune(model, tokenizer)

    chat = [{"role": "user", "content": "What is the capital of Italy?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    answer = model.eval().generate(**prompt, max_new_tokens=20, do_sample=False, use_cache=True)
    print(tokenizer.decode(answer[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    main()
