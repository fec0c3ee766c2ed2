"""FlashInfer 0.7.8's names on Tilewright's ops: `import tilewright.compat.flashinfer as flashinfer`.

As there, nothing here is differentiable. Tuning hints are ignored, and an option that we lack is refused by name.
"""

# ruff: noqa: F401, F403
from tilewright.compat.flashinfer import activation, decode, norm, page, prefill, rope, sampling
from tilewright.compat.flashinfer.activation import *
from tilewright.compat.flashinfer.decode import *
from tilewright.compat.flashinfer.norm import *
from tilewright.compat.flashinfer.page import *
from tilewright.compat.flashinfer.prefill import *
from tilewright.compat.flashinfer.rope import *
from tilewright.compat.flashinfer.sampling import *
