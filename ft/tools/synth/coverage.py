"""Decides which passages are asked next, and which pairs are kept."""

from collections import Counter
from dataclasses import dataclass, field

from ft.tools.synth.pairs import Pair, prompt_for
from ft.tools.synth.passages import Passage
from ft.tools.synth.support import is_supported, words_of

USUAL_ROWS = 3  # of a passage
_MISSES_IN_A_ROW = 3  # after which a passage is not asked again


@dataclass
class Yield:
    """What one passage has given."""

    passage: Passage
    kept: list[Pair] = field(default_factory=list)
    attempts: int = 0
    misses: int = 0

    @property
    def prompt(self) -> str:
        return prompt_for(self.passage.text, [each.question for each in self.kept])


class Coverage:
    """No passage gets a further row while another that still yields has fewer."""

    def __init__(self, passages: list[Passage], rows: int | None) -> None:
        self.yields = [Yield(each) for each in passages]
        self.wanted = rows or USUAL_ROWS * len(passages)
        self.kept = 0
        self.dropped: Counter[str] = Counter()
        self._most = rows or USUAL_ROWS
        self._questions: set[str] = set()
        # The rows that do not go round once more are spread over all documents.
        count = len(passages)
        rest = self.wanted % count
        first = {(2 * number + 1) * count // (2 * rest) for number in range(rest)}
        self._order = [self.yields[at] for at in sorted(range(count), key=lambda at: at not in first)]

    def next_round(self) -> list[Yield]:
        """Empty once there are enough rows, or no passage yields more."""
        yielding = [each for each in self._order if each.misses < _MISSES_IN_A_ROW and len(each.kept) < self._most]
        fewest = min((len(each.kept) for each in yielding), default=0)
        return [each for each in yielding if len(each.kept) == fewest][: self.wanted - self.kept]

    def add(self, own: Yield, pair: Pair) -> None:
        question = " ".join(words_of(pair.question)).casefold()
        if question in self._questions:
            self.drop(own, "repeated")
        elif not is_supported(own.passage.text, pair.question, pair.answer):
            self.drop(own, "unsupported")
        else:
            self._questions.add(question)
            self.kept += 1
            own.kept.append(pair)
            own.attempts += 1
            own.misses = 0

    def drop(self, own: Yield, reason: str) -> None:
        self.dropped[reason] += 1
        own.attempts += 1
        own.misses += 1
