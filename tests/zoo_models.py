"""The zoo's models, for tests that must also pass under an older transformers."""

import pytest
import zoo


def tiny_or_skip(kind, *args, **config):
    if kind not in zoo.kinds():
        pytest.skip(f"this transformers has no {kind}")
    return zoo.tiny(kind, *args, **config)
