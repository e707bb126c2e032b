"""One sequence of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

IGNORED = -100  # the label of a token that is not supervised


@dataclass(frozen=True, eq=False)
class Example:
    """One sequence of tokens. A supervised token is predicted from those before it, so the first never is."""

    tokens: np.ndarray
    supervised: np.ndarray
    side: int = 0  # 1 for a rejected or undesirable answer
    # The candidates that each supervised token was drawn from: their ids, or as uint8 a bit for each token.
    kept: Sequence[np.ndarray] | None = None

    @classmethod
    def of(cls, prompt: np.ndarray, answer: Sequence[int]) -> "Example":
        tokens = np.concatenate([prompt, np.array(answer, dtype=np.int32)])
        return cls(tokens, np.arange(len(tokens)) >= len(prompt))

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def supervised_tokens(self) -> int:
        return int(np.count_nonzero(self.supervised))

    @property
    def labels(self) -> list[int]:
        return np.where(self.supervised, self.tokens, IGNORED).tolist()
