"""Run by torchrun: a patched Llama under accelerate's DDP and FSDP2 set-ups, against stock in one process."""

import copy
import os

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from tiny_models import assert_close_to, tiny
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import tilewright as tw

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


def train(model, optimizer, batches):
    for tokens in batches:
        model(input_ids=tokens, labels=tokens).loss.backward()
        tw.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return dict(enumerate(p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5)


def check(name, prepare, tolerance=1e-4, **config):
    torch.manual_seed(0)
    stock, batches = tiny(device=DEVICE, **config), torch.randint(3, 211, (2, 4, 13), device=DEVICE)
    patched = copy.deepcopy(stock)
    tw.patch(patched)
    seen = tw.explain(train, *prepare(patched), batches.chunk(dist.get_world_size(), 1)[dist.get_rank()])
    assert_close_to(seen.result, train(stock, sgd(stock), batches), tolerance)
    ours = {call.op for call in seen.calls if call.backend == ("triton" if ON_GPU else "cpu")}
    assert "linear_cross_entropy" in ours and "cross_entropy" not in ours, seen
    print(f"passed: {name} over {dist.get_backend()}", flush=True)


def fsdp2(mixed_precision):
    def prepare(model):
        AcceleratorState._reset_state()
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
        plugin.set_mixed_precision(mixed_precision) if mixed_precision != "no" else None
        accelerator = Accelerator(fsdp_plugin=plugin, mixed_precision=mixed_precision)
        # accelerate turns to FSDP by itself only on several GPUs.
        accelerator.state.distributed_type, accelerator.state.fsdp_plugin = DistributedType.FSDP, plugin
        model, optimizer = accelerator.prepare(model, sgd(model))
        assert isinstance(model.lm_head, FSDPModule)
        return model, optimizer

    return prepare


if __name__ == "__main__":
    os.environ["ACCELERATE_USE_CPU"] = str(not ON_GPU)
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    check("DDP", lambda model: (DistributedDataParallel(model), sgd(model)))
    check("FSDP2", fsdp2("no"))
    check("FSDP2, tied", fsdp2("no"), tie_word_embeddings=True)
    check("FSDP2, bfloat16", fsdp2("bf16"), 3e-2)
    dist.destroy_process_group()
