"""`tw.patch` on diffusers' models, whose norms are torch.nn's."""

import copy

import pytest
import torch

import tilewright as tw

diffusers = pytest.importorskip("diffusers")


def unet(device):
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    return model, (torch.tensor([10, 500], device=device), torch.randn(2, 3, 8, device=device))


def vae(device):
    model = diffusers.AutoencoderKL(
        in_channels=4,
        block_out_channels=(16, 32),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
    )
    return model, ()


def step(model, *inputs):
    """The output, and every parameter's gradient in one vector."""
    output = model(*inputs).sample
    grads = torch.autograd.grad(output.square().mean(), list(model.parameters()))
    return output, torch.cat([grad.flatten() for grad in grads])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["first", "last"])
@pytest.mark.parametrize("build", [unet, vae])
def test_patched_matches_stock(native, build, layout):
    stock, conditions = build(native.device)
    stock = torch.nn.Module.to(stock, native.device, memory_format=layout)
    norms = [module for module in stock.modules() if isinstance(module, (torch.nn.GroupNorm, torch.nn.LayerNorm))]
    for parameter in torch.nn.ModuleList(norms).parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    patched = copy.deepcopy(stock)
    tw.patch(patched, skip=["linear"])
    inputs = (torch.randn(2, 4, 8, 8, device=native.device).contiguous(memory_format=layout), *conditions)

    seen = tw.explain(step, patched, *inputs)
    assert (len(seen.calls), seen.backend) == (len(norms), native.backend)
    # cuDNN's convolutions are TF32 by default, and magnify a change in the last place.
    tolerance = 1e-2 if native.device == "cuda" else 1e-4
    for result, expected in zip(seen.result, step(stock, *inputs), strict=True):
        assert (result - expected).norm() < tolerance * expected.norm()
