"""A reward with TRL's signature. Each column of the data arrives as a list, with an entry for each completion."""


def names_the_team(completions: list[str], team: list[str], **others: object) -> list[float]:
    return [float(right in completion.lower()) for completion, right in zip(completions, team, strict=True)]
