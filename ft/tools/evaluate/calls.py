"""Whether an answer makes the expected tool calls."""

import json
from collections import Counter

from ft.engine.data.calls import Call
from ft.engine.data.response import Response


def makes_the_calls(response: Response, expected: Response) -> bool:
    """The same functions with the same arguments. The order of keys and calls, spacing and prose do not count."""
    return not response.malformed and Counter(map(_spelled, response.calls)) == Counter(map(_spelled, expected.calls))


def _spelled(call: Call) -> str:
    """3 and 3.0 are one number, but neither is "3" or true."""

    def number(text: str) -> int | float:
        return int(float(text)) if float(text).is_integer() else float(text)

    return json.dumps(json.loads(json.dumps(call), parse_float=number), sort_keys=True)
