"""A tiny, seeded model of any type that transformers has, and a batch for it. Nothing is downloaded.

model = zoo.tiny("qwen3_vl")
loss = zoo.loss_of(model(**zoo.batch(model)))
"""

from zoo.batches import batch, loss_of, prompts
from zoo.catalog import Kind, kinds
from zoo.models import tiny, without_libraries

__all__ = ["Kind", "batch", "kinds", "loss_of", "prompts", "tiny", "without_libraries"]
