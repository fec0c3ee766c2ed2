"""Train a small patched Llama with FSDP2, on CPUs or on one GPU a process.

torchrun --nproc-per-node 2 examples/train_distributed.py
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import tilewright as tw

VOCABULARY = 64


def train(device: str, steps: int = 20) -> list[float]:
    """Teaches the model to count, and returns each step's loss, averaged over the ranks."""
    torch.manual_seed(0)  # every rank starts from the same weights
    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
    )
    model = LlamaForCausalLM(config).to(device)
    tw.patch(model)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model.model.layers, model):  # lm_head stays with the root, which keeps its loss fused
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    torch.manual_seed(1 + dist.get_rank())  # and sees its own data
    losses = []
    for step in range(steps):
        tokens = ((torch.randint(VOCABULARY, (4, 1)) + torch.arange(32)) % VOCABULARY).to(device)
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        norm = tw.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        mean = loss.detach() / dist.get_world_size()
        dist.all_reduce(mean)
        losses.append(mean.item())
        if dist.get_rank() == 0:
            print(f"step {step:2d}  loss {losses[-1]:.3f}  gradient norm {norm.item():.3f}")
    return losses


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    try:
        train("cuda" if on_gpus else "cpu")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
