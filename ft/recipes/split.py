"""A source's `split`, such as `train[:90%]`. Its slice means what it does in Hugging Face's `datasets`."""

import re
from dataclasses import dataclass

_BOUND = r"(-?\d[\d_]{0,20}%?)?"
_SPLIT = re.compile(rf"([\w.]*)(?:\[{_BOUND}:{_BOUND}\])?", re.ASCII)


@dataclass(frozen=True)
class Split:
    name: str = "train"
    start: str | None = None  # a row's index or a percentage; a negative one counts from the end
    stop: str | None = None

    @classmethod
    def parse(cls, text: str | None) -> "Split | None":
        """None if the text is not one split with at most one slice."""
        if not (found := _SPLIT.fullmatch((text or "").replace(" ", ""))):
            return None
        split = cls(found[1] or cls.name, found[2], found[3])
        in_percent = [bound.endswith("%") for bound in split.bounds]
        if any(in_percent) and not (all(in_percent) and all(abs(_number(bound)) <= 100 for bound in split.bounds)):
            return None
        return split

    def __str__(self) -> str:
        return f"{self.name}[{self.start or ''}:{self.stop or ''}]" if self.bounds else self.name

    @property
    def bounds(self) -> list[str]:
        return [bound for bound in (self.start, self.stop) if bound]

    @property
    def needs_count(self) -> bool:
        """Whether its rows depend on how many there are."""
        return any(bound.endswith("%") or bound.startswith("-") for bound in self.bounds)

    def rows(self, count: int) -> range:
        def index(bound: str | None) -> int | None:
            if bound is None:
                return None
            return round(_number(bound) * count / 100) if bound.endswith("%") else _number(bound)

        return range(count)[index(self.start) : index(self.stop)]


def _number(bound: str) -> int:
    return int(bound.strip("%").replace("_", ""))
