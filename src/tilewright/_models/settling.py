"""Decisions that follow from a module's structure, made once for each structure and not on every call.

Nothing tells us when someone adds a hook, swaps a child or wraps a class. So a call takes a fingerprint of all that,
and looks the decision up.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.compiler import is_dynamo_compiling

from tilewright._C import Fingerprinter
from tilewright._runtime.boundary import with_own_code
from tilewright._runtime.torch_internals import MODULE_TABLES, children_of

Decision = TypeVar("Decision")

_MOST_STRUCTURES = 256
_fingerprint = Fingerprinter(nn.Module, *MODULE_TABLES).take


def settled(decide: Callable[..., Decision]) -> Callable[..., Decision]:
    """`decide(*modules)` may look only at what the fingerprint holds of them and of all their descendants.

    That is their classes with all that those define, the names of their attributes, and how many hooks they have. It
    must not depend on the values of attributes, or hold a module or a tensor. A decision is good until someone else's
    code runs.
    """
    known: dict[int | None, Decision] = {}

    @functools.wraps(decide)
    def look_up(*modules: Any) -> Decision:
        if is_dynamo_compiling():  # the compiler guards on what `decide` reads
            return decide(*modules)
        structure = _fingerprint(modules)
        try:
            return known[structure]
        except KeyError:
            pass
        decision = decide(*modules)
        if len(known) >= _MOST_STRUCTURES:
            known.clear()
        if structure is not None:
            known[structure] = decision
        return decision

    return with_own_code(look_up)


def child_of(owner: nn.Module, name: str) -> Any:
    """The attribute, if it is one of the children that the fingerprint covers; else None."""
    return None if name in owner.__dict__ or name not in children_of(owner) else getattr(owner, name)
