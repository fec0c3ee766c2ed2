"""Rows that the caller has packed and the layers keep: telling the mixers where each sequence begins."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._models.attention import Attention
from tilewright._models.mixer import MASK, Mixer
from tilewright._models.padding import caches_by_default, wants_cache
from tilewright._models.padding_layout import boundaries_at
from tilewright._models.padding_mixers import why_not_mixers
from tilewright._models.padding_plan import plan_of
from tilewright._models.recognition.backbones import text_call
from tilewright._models.swapping import Role, active_role
from tilewright._runtime import scope
from tilewright._runtime.registry import PLAIN_TYPES
from tilewright._runtime.torch_internals import children_of, functorch_active

SEQUENCES = "seq_idx", "cu_seq_lens_q"  # transformers' keywords for rows that the caller has packed


def sequences_of(backbone: Any, options: dict[str, Any], tokens: Tensor) -> dict[str, Tensor]:
    """The keywords that tell the mixers where `position_ids` restart, in an uncached call that keeps its rows."""
    (batch, length), restarts = tokens.shape[:2], _restarts(options)
    if restarts is None or restarts.shape not in ((1, length - 1), (batch, length - 1)):
        return {}
    if _why_not_apart(backbone) or options.get("seq_idx") is not None:
        return {}
    restarts = restarts.expand(batch, -1).to(tokens.device)
    numbers = {"seq_idx": F.pad(restarts, (1, 0)).cumsum(1, dtype=torch.int32)}
    if batch > 1 or options.get("cu_seq_lens_q") is not None or torch.compiler.is_compiling():
        return numbers
    return numbers | {"cu_seq_lens_q": boundaries_at(restarts).int()}  # which spares each mixer a wait for the GPU


def spares_cache(backbone: Any, options: dict[str, Any]) -> bool:
    """Whether a call that names its sequences goes without a cache that only the config asks for.

    Stock may refuse such a call. With the cache, the attention would see across the sequences that we keep apart.
    """
    if all(options.get(name) is None for name in SEQUENCES) or wants_cache(options):
        return False
    return caches_by_default(backbone, options) and _restarts(options) is not None and not _why_not_apart(backbone)


def note_shared_states(model: Any, options: dict[str, Any]) -> None:
    """Tells `explain` if `model`'s mixers may not keep apart the sequences that this call's `position_ids` mark."""
    mixers = {each for each in model.modules() if active_role(each, Mixer)}
    holders = [each for each in model.modules() if getattr(active_role(each, Role), "recurrent", False)]
    if not (mixers or holders) or _restarts(options) is None:
        return
    if not (backbone := next((each for each in holders if mixers <= set(each.modules())), None)):
        why = "its layers are in no causal backbone that we can follow"
    elif not (why := _why_not_apart(backbone)) and mixers:
        if wants_cache(options) or (caches_by_default(backbone, options) and not spares_cache(backbone, options)):
            why = "the call returns a cache; pass use_cache=False"
        elif isinstance(plan := plan_of(backbone, text_call(backbone, use_cache=False)), str):
            why = plan
    if why:
        scope.note(f"a state may run from one packed sequence into the next, as in the stock model, since {why}")


def _restarts(options: dict[str, Any]) -> Tensor | None:
    """(B or 1, S - 1) flags. None if there are none, which the compiler cannot know, or a mask overrides them."""
    positions, compiling = options.get("position_ids"), torch.compiler.is_compiling()
    if not isinstance(positions, Tensor) or options.get(MASK) is not None or not (compiling or _has_values(positions)):
        return None
    if positions.ndim == 3 and positions.shape[0] == 4:  # the text's, then an image's three
        positions = positions[0]
    if positions.ndim != 2:
        return None
    restarts = positions.diff() != 1
    return restarts if compiling or restarts.any() else None


def _has_values(x: Tensor) -> bool:
    capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
    return type(x) in PLAIN_TYPES and not (x.is_meta or functorch_active() or capturing)


def _why_not_apart(backbone: Any) -> str:
    """The compiler follows this too."""
    paths, layers = [], backbone._tilewright_role.layers
    for number, layer in children_of(getattr(backbone, layers)).items():
        children = {name: each for name, each in children_of(layer).items() if each is not None}
        mixers = [name for name, each in children.items() if active_role(each, Mixer) is not None]
        if not mixers and all(active_role(each, Attention) is None for each in children.values()):
            return f"{layers}.{number} has no attention or convolution that is ours"
        for name in mixers:
            if not children[name]._tilewright_role.is_tokenwise:
                return f"{layers}.{number}.{name} may mix tokens in other ways"
            paths.append((layers, number, name))
    return why_not_mixers(backbone, tuple(paths))
