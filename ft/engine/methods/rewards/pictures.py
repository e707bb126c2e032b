"""The prompts' pictures as arguments of a user's reward. They are decoded only for one that names them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ft.engine.data.media import attachments_of
from ft.engine.methods.rewards.rollout import Rollout


def picture_arguments(
    wanted: Collection[str], rollouts: Sequence[Rollout], columns: Mapping[str, list[Any]]
) -> dict[str, list[Any]]:
    """`pictures` has a list for each completion. So have TRL's `images` and `image`, unless a column has file names."""
    attached = [attachments_of(each.attached) for each in rollouts]
    names: tuple[str, ...] = ("pictures", "images", "image") if any(attached) else ("pictures",)
    names = tuple(x for x in names if x in wanted and all(value is None for value in columns.get(x, ())))
    distinct = {id(each): each for own in attached for each in own if names}
    decoded = {key: each.decoded() for key, each in distinct.items()}

    def argument(name: str) -> list[Any]:
        lists = [[decoded[id(each)].copy() for each in own] for own in attached]
        return [next(iter(own), None) for own in lists] if name == "image" else lists

    return {name: argument(name) for name in names}
