"""The Triton kernels, under the names of the C++ ones."""

from tilewright._ops.sample.gpu_distributions import distribution
from tilewright._ops.sample.gpu_drafts import verify_drafts
from tilewright._ops.sample.gpu_draws import bind_next_tokens, draw_tokens, next_tokens

__all__ = ["bind_next_tokens", "distribution", "draw_tokens", "next_tokens", "verify_drafts"]
