"""Reads a judge's verdict. What could mean two things, or could be the graded response's own words, is unreadable."""

import json
import re
from contextlib import suppress
from typing import Any

BEST = 10
SCHEMA = {
    "type": "object",
    "properties": {"reasons": {"type": "string"}, "score": {"type": "number"}},
    "required": ["reasons", "score"],
    "additionalProperties": False,
}

_MARKUP = r"[ \t*_`]{0,8}"
_NUMBER = r"\d{1,3}(?:\.\d{1,6})?"
_VALUE = rf"""
    \[{{0,2}} "? (?P<score>-?{_NUMBER}) "? \]{{0,2}}
    (?: {_MARKUP} \(? (?: / | out\ of ) \ ? (?P<best>{_NUMBER}) \)? )?
"""
_SCALE = rf"\( (?: (?P<lowest>\d) \ ? (?: [-\u2013] | to ) | out\ of ) \ ? (?P<highest>{_NUMBER}) \)"
_LABEL = rf"""
    (?<![a-z]) (?: score | rating | grade ) "? (?: \ \#(?P<tag>\w{{1,16}}) )? {_MARKUP} (?: {_SCALE} )? {_MARKUP}
    (?: [:=] | \bis\b :? | \n | \ (?=\d) ) [\s*_`]{{0,8}}
"""
_FLAGS = re.IGNORECASE | re.VERBOSE
_MENTION = re.compile(rf"{_LABEL} (?: {_VALUE} )?", _FLAGS)
_BARE = re.compile(rf"[\s*_`]* {_VALUE} [\s*_`.!]*", _FLAGS)
# Before a verdict: the start of a line, of a sentence or of a JSON field. After one: nothing that could qualify it.
_OPENING = re.compile(
    r"""(?: \A | \n | [.!?]["')]?\s | [{,]\s*" ) [ \t*_`#-]*
    (?: (?: therefore | thus | so ) ,?\ )? (?: (?: my | the )\ )? (?P<final> (?: final | overall )[ _] )? \Z""",
    _FLAGS,
)
_CLOSING = re.compile(
    r"[ \t*_`]* (?: \Z | [\r\n}] | [.!?,;][\s*_`] | [.!]\Z | ,\" | [-\u2013\u2014(]\ ?[a-z] )", _FLAGS
)
_QUALIFIER = re.compile(r"(?! [.!?}] | ,\s*\" ) [^\n.!?]*? (?: \d | out\ of | scale | \bstars?\b | \bif\b )", _FLAGS)
_LONGEST_OPENING = 48
_LONGEST_SENTENCE = 200
_TAGGED = 2  # the highest rank


def claimed_scores(response: str) -> set[float]:
    """The scores that a response states itself, in a form that would be read if a judge repeated it."""
    return {float(each["score"]) for each in _MENTION.finditer(response) if each["score"]}


def read_verdict(reply: str, response: str = "", tag: str | None = None) -> float | None:
    """The score as a share of the best one. `response` is what was graded, and `tag` marks the judge's own line."""
    if not _object_in(reply):
        reply = _after_thinking(reply)
        if "<think>" in reply:
            return None
    if fields := _object_in(reply):
        share = _field_share(fields)
        is_repeated = _squeezed(_unfenced(reply)) in _squeezed(response)
    elif found := _BARE.fullmatch(reply.strip()):
        share = _share(found)
        is_repeated = _squeezed(reply) == _squeezed(_after_thinking(response))
    else:
        return _stated_share(reply, claimed_scores(response), tag)
    return None if share and is_repeated else share


def _after_thinking(text: str) -> str:
    return text.rpartition("</think>")[2]


def _unfenced(reply: str) -> str:
    return reply.strip().strip("`").removeprefix("json")


def _object_in(reply: str) -> dict[str, Any] | None:
    """The JSON object that the whole reply is, also in a code block."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(_unfenced(reply)), dict):
            return {name.lower(): each for name, each in value.items()}
    return None


def _field_share(fields: dict[str, Any]) -> float | None:
    stated = next((fields[name] for name in ("final_score", "score", "rating", "grade") if name in fields), None)
    best = next((f"/{each}" for name, each in fields.items() if re.match("max|out_?of|scale", name)), "")
    found = _BARE.fullmatch(f"{stated}{best}")
    return _share(found) if found else None


def _stated_share(reply: str, claimed: set[float], tag: str | None) -> float | None:
    """The verdicts that count most must agree: the tagged ones, or else the final ones, or else all."""
    by_rank: dict[int, set[float | None]] = {}
    repeated: list[float] = []
    for found in _MENTION.finditer(reply):
        opening = _OPENING.search(reply, max(0, found.start() - _LONGEST_OPENING), found.start())
        is_tagged = tag is not None and found["tag"] == tag
        if not (found["score"] and (opening or is_tagged)):
            continue
        share = _share(found) if _ends_there(found) else None
        if share and not is_tagged and float(found["score"]) in claimed:
            repeated.append(share)
        else:
            rank = _TAGGED if is_tagged else int(bool(opening and opening["final"]))
            by_rank.setdefault(rank, set()).add(share)
    rank = max(by_rank, default=0)
    if len(by_rank.get(rank, ())) != 1:
        return None
    (share,) = by_rank[rank]
    # The lower one may be the judge's own after all, and a response must not gain by stating it.
    return None if share and rank != _TAGGED and share > min(repeated, default=1) else share


def _ends_there(found: re.Match[str]) -> bool:
    rest = found.string[found.end() : found.end() + _LONGEST_SENTENCE]
    if "\n" in found[0]:  # under a heading, it may be the number of a list's item
        return not rest.partition("\n")[0].strip(" \t\r*_`.")
    return bool(_CLOSING.match(rest)) and not _QUALIFIER.match(rest)


def _share(found: re.Match[str]) -> float | None:
    parts = found.groupdict()
    bests = {float(each) for each in (parts["best"], parts.get("highest")) if each} or {BEST}
    best = bests.pop()
    score = float(parts["score"])
    starts_above_zero = parts.get("lowest") not in (None, "0") and best != BEST  # is 1 on "1-5" nothing, or a fifth?
    return score / best if best and 0 <= score <= best and not bests and not starts_above_zero else None


def _squeezed(text: str) -> str:
    return "".join(text.split()).lower()
