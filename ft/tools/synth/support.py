"""Whether a passage supports an answer, judged by their words. It cannot tell true words in a false order."""

import re
import unicodedata

_LEAST_SHARE = 0.75  # of an answer's own words, that must be the passage's
_STEM = 5  # letters that two forms of a word share
_SHORT = 3  # letters of a word that says little, such as "the"
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han, where each character counts as a word
_WORD = re.compile(rf"\d+(?:[.,:]\d+)*|[{_UNSPACED}]|[^\W\d_{_UNSPACED}]+")
_SENTENCE = re.compile(r"(?<=[.!?:])\s+|\n")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_BROKEN_WORD = re.compile(r"(?<=[^\W\d])(?:[-\u00ad\u2010] *\n *|\u00ad)")  # as at the end of a line in a PDF
_NEGATION = re.compile(r"\b(?:not|never|cannot)\b|n['\u2019]t\b", re.IGNORECASE)
_ANY_NEGATION = re.compile(rf"{_NEGATION.pattern}|\b(?:no|none|nobody|nothing|nor|without|only)\b", re.IGNORECASE)
_NUMBERS = {
    "two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9, "ten": 10, "eleven": 11,
    "twelve": 12, "thirteen": 13, "fourteen": 14, "fifteen": 15, "sixteen": 16, "seventeen": 17, "eighteen": 18,
    "nineteen": 19, "twenty": 20, "thirty": 30, "forty": 40, "fifty": 50, "sixty": 60, "seventy": 70, "eighty": 80,
    "ninety": 90, "hundred": 100, "thousand": 1000,
}  # fmt: skip


def words_of(text: str) -> list[str]:
    return _WORD.findall(_THOUSANDS.sub("", unicodedata.normalize("NFKC", text)))


def is_supported(passage: str, question: str, answer: str) -> bool:
    """Its numbers and names must all be the passage's, and so must most of the words that it adds to the question."""
    known = set(map(_stem, words_of(passage) + words_of(_BROKEN_WORD.sub("", passage))))
    if not _facts(answer) <= known or (_NEGATION.search(answer) and not _ANY_NEGATION.search(passage)):
        return False
    own = set(map(_stem, words_of(answer))) - set(map(_stem, words_of(question)))
    telling = {each for each in own if len(each) > _SHORT or each[0].isdecimal() or not each.isascii()}
    judged = telling or own
    return bool(judged) and len(judged & known) >= _LEAST_SHARE * len(judged)


def _facts(answer: str) -> set[str]:
    """Numbers, and words with a capital letter that do not begin a sentence."""
    facts = set()
    for sentence in _SENTENCE.split(answer):
        for at, word in enumerate(words_of(sentence)):
            if _stem(word)[0].isdecimal() or (at and len(word) > 1 and word[0].isupper()):
                facts.add(_stem(word))
    return facts


def _stem(word: str) -> str:
    word = word.casefold()
    if word in _NUMBERS or word[0].isdecimal():
        return str(_NUMBERS.get(word, word))
    return (word.removesuffix("s") if len(word) > _SHORT else word)[:_STEM]
