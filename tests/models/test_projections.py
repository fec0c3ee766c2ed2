"""A new kind of projection, added as docs/architecture.md says, gets every block with no backward of its own."""

import copy
import functools
from typing import NamedTuple

import pytest
import torch
from tiny_models import assert_close_to, batch, loss_and_gradients, tiny
from torch import Tensor, nn

import tilewright as tw
from tilewright._fused.projection import Saved
from tilewright._kernels.formats import FORMATS
from tilewright._kernels.product import ACCUMULATE, Epilogue, Operand, product
from tilewright._models import projections
from tilewright._models.observers import unobserved


class AdapterOnMXFP4(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.base, self.calls = tw.quantize(linear.weight.detach(), "mxfp4"), 0
        self.a = nn.Parameter(torch.randn_like(linear.weight[:4]) / 8)
        self.b = nn.Parameter(torch.randn_like(linear.weight[:, :4]).contiguous() / 8)

    def forward(self, x):
        self.calls += 1
        return x @ tw.dequantize(self.base).T + x @ self.a.T @ self.b.T


class Adapted(NamedTuple):
    base: Operand
    a: Tensor
    b: Tensor

    @property
    def tensors(self):
        return self.a, self.b, self.base.data, self.base.scale, self.base.block_scales

    def outputs_for(self, inputs):
        return len(self.b) if inputs == self.base.width else None

    def prepared(self, dtype, autocast):
        return self if dtype == self.a.dtype else None

    def forward(self, op, x, out, accumulate):
        product(op, x, self.a.T, low := x.new_empty((len(x), len(self.a))))
        product(op, x, self.base.T, out, Epilogue(accumulate=accumulate))
        product(op, low, self.b.T, out, ACCUMULATE)
        return Saved(functools.partial(AdaptedGradients, self.base.format), (low, *self.tensors))


class AdaptedGradients:
    reads_input = True

    def __init__(self, format, op, wanted, low, a, b, data, scale, block_scales):
        self.op, self.low, self.a, self.b = op, low, a, b
        self.base = Operand(data, format, scale, block_scales, a.shape[1])

    def of_input(self, dy, out, accumulate):
        self.dlow = dy @ self.b
        product(self.op, dy, self.base, out, Epilogue(accumulate=accumulate))
        product(self.op, self.dlow, self.a, out, ACCUMULATE)

    def of_parameters(self, dy, x):
        return self.dlow.T @ x, dy.T @ self.low, None, None, None


def as_adapted(layer):
    q = layer.base
    base = Operand(q.data, FORMATS[q.format], q.scale, q.block_scales.view(torch.uint8), q.shape[1])
    return Adapted(base, layer.a, layer.b)


@pytest.mark.parametrize("names", [("q_proj", "up_proj"), ("k_proj", "v_proj", "gate_proj", "down_proj")], ids="+".join)
def test_blocks_take_a_new_kind_beside_plain_layers(native, monkeypatch, names):
    plain = projections._reading
    monkeypatch.setattr(
        projections,
        "_reading",
        lambda layer: as_adapted if type(layer) is AdapterOnMXFP4 and unobserved(layer) else plain(layer),
    )
    stock, inputs = tiny(device=native.device), batch(native.device)
    paths = [path for path, _ in stock.named_modules() if path.endswith(names)]
    for path in paths:
        stock.set_submodule(path, AdapterOnMXFP4(stock.get_submodule(path)))
    tw.patch(patched := copy.deepcopy(stock))

    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs))
    assert {(stock.get_submodule(path).calls, patched.get_submodule(path).calls) for path in paths} == {(1, 0)}
