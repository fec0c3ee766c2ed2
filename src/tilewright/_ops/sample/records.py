"""What the choice of a token is told, and what it keeps from one decoding step to the next."""

from typing import NamedTuple, Protocol

from torch import Tensor


class Sampling(NamedTuple):
    """transformers' options of these names, in its order. The defaults change nothing. A graph holds their values."""

    repetition_penalty: float = 1.0
    temperature: float = 1.0  # 0 is greedy, and turns the three filters off
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class Options(NamedTuple):
    """How a row is read and filtered, as the kernels take it. A tensor has a value a row, and overrides its number."""

    temperatures: Tensor | None = None
    top_ks: Tensor | None = None
    top_ps: Tensor | None = None
    min_ps: Tensor | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    softcap: float = 0.0  # unless 0, a logit is first squeezed to softcap * tanh(logit / softcap)
    probabilities: bool = False  # the row holds weights, not logits, and has no temperature
    keeps_ties: bool = False  # top-p keeps all that equals its last token, not just the highest ids that it needs
    joint: bool = False  # top-p measures the whole row, not what top-k left

    @property
    def greedy(self) -> bool:
        return self.temperatures is None and self.temperature == 0

    def filters(self, vocabulary: int) -> bool:
        """Whether any row may lose a token."""
        by_row = self.top_ks is not None or self.top_ps is not None or self.min_ps is not None
        return not self.greedy and (by_row or 0 < self.top_k < vocabulary or self.top_p < 1 or self.min_p > 0)


OPTIONS_SCHEMA = (
    "Tensor? temperatures, Tensor? top_ks, Tensor? top_ps, Tensor? min_ps, float temperature, SymInt top_k, "
    "float top_p, float min_p, float softcap, bool probabilities, bool keeps_ties, bool joint"
)
# What `distribution` gives for each token: its probability, the logarithm of that, or its own logit if it is kept.
FORMS = ("probabilities", "logarithms", "logits")


class Rows(Protocol):
    """The rows of a decoding step, each (B,), as they were when it computed the logits."""

    @property
    def tokens(self) -> Tensor:
        """int64. Becomes the chosen token."""

    @property
    def positions(self) -> Tensor:
        """int32. Grows by one."""

    @property
    def lengths(self) -> Tensor:
        """int32. Grows by one, or becomes -1 if the reply ends. A row is idle while this is negative."""

    @property
    def slots(self) -> Tensor:
        """int32. The number of the row's sequence, which no other live row has. Never written."""


class Replies(NamedTuple):
    """The replies of N sequences, by number. All of it is on the device, so one graph can serve many calls."""

    tokens: Tensor  # (N, capacity) int64. New token t goes to column t % capacity
    counts: Tensor  # (N,) int32: the new tokens so far, an end token included
    minimums: Tensor  # (N,) int32: no end token is chosen while the count is below this
    limits: Tensor  # (N,) int32: a reply ends when its count reaches this
    end_tokens: Tensor  # (E,) int64. E may be 0, and -1 is padding
    seed: Tensor  # (2,) int64, as from `draw_seed`
    seen: Tensor | None = None  # (N, V) bool: the tokens of the prompt and the reply. Only a penalty needs it
