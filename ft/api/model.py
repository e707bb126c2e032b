"""A model that stays in memory between questions."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ft.api import commands
from ft.api.python_call import PythonCall, python_call
from ft.engine.core.events import Event, Notice
from ft.engine.data.read.memory import is_table, rows_of, write_rows
from ft.errors import RunError, UserError, quoted
from ft.tools.options import AnswerOptions, PredictOptions, given_source
from ft.tools.remote.client import RemoteModel

_CUT_OFF = "The answer was cut off; `--max-new-tokens` allows more."


class Model:
    """What `ft.load` returns. Its memory is freed when nothing refers to it any more."""

    def __init__(self, model: Any, *, accept_changes: bool = False, trust: bool = False, **defaults: Any) -> None:
        self._defaults = defaults
        self._name = str(model)
        self._reports = _Reports()
        with python_call() as call:
            side = AnswerOptions.of(**defaults).side
            named = commands.find(model, accept_changes=accept_changes, trust=trust)
            self._reports.call = call
            self._runner = commands.new_runner(named, commands.Caller(self._reports, call.importing))
            self._runner.model(side)

    def __repr__(self) -> str:
        return f"ft.load({self._name!r})"

    def chat(
        self, prompt: str | Sequence[Mapping[str, Any]] | None = None, *, image: Any = None, **options: Any
    ) -> str:
        """The answer to a text, or to a list of messages. Calls are independent: to go on, give all the turns.

        `image` is a path or a Pillow image, or a list of those. The options are those of `ft chat`.
        """
        from ft.tools.chat import answer_once

        images = [] if image is None else image if isinstance(image, list | tuple) else [image]
        with self._calling() as call:
            asked = AnswerOptions.of(**self._defaults | options)
            answer, was_cut_off = answer_once(self._runner, prompt, images, asked)
            if was_cut_off:
                call.report(Notice(_CUT_OFF))
        return answer

    def predict(self, data: Any, **options: Any) -> list[dict[str, Any]]:
        """Each row with the columns that `ft predict` adds. The options are those of that command.

        `data` is a list of prompts or of dicts, a DataFrame, a Dataset, or the path of a file.
        """
        with self._calling() as call:
            asked = PredictOptions.of(**self._defaults | options)
            if isinstance(data, str | os.PathLike):
                return self._answered(data, asked)
            if not (rows := _as_rows(data)):
                return []
            with tempfile.TemporaryDirectory(prefix="ft-rows-") as scratch:
                path = write_rows(rows, "data", Path(scratch))
                call.names[str(path)] = "data"
                return list(map(_with_given_values, self._answered(path, asked), rows))

    def _answered(self, path: str | os.PathLike[str], options: PredictOptions) -> list[dict[str, Any]]:
        from ft.tools.predict.job import answered_rows

        if options.url is not None:
            raise UserError("url", "this model is loaded here", "give it to `ft.load`, with the remote model's name")
        return answered_rows(self._runner, given_source(path), options)

    @contextmanager
    def _calling(self) -> Iterator[PythonCall]:
        with python_call() as call:
            call.quieten_libraries()
            self._reports.call = call
            yield call


class ModelAtUrl(Model):
    """A model behind OpenAI's API. Nothing is loaded, and nothing is sent until it is asked."""

    def __init__(self, model: Any, **defaults: Any) -> None:
        self._defaults = defaults
        self._name = str(model)
        self._reports = _Reports()
        with self._calling():
            RemoteModel(model, PredictOptions.of(**defaults), self._reports)

    def chat(
        self, prompt: str | Sequence[Mapping[str, Any]] | None = None, *, image: Any = None, **options: Any
    ) -> str:
        messages = prompt if isinstance(prompt, list | tuple) else [{"role": "user", "content": prompt or ""}]
        (row,) = self.predict([{"messages": messages} | ({} if image is None else {"images": image})], **options)
        if row["error"]:
            raise RunError(f"{self._name} gave no answer: {row['error']}.")
        if row.get("cut_off"):
            with self._calling() as call:
                call.report(Notice(_CUT_OFF))
        return row["prediction"]

    def _answered(self, path: str | os.PathLike[str], options: PredictOptions) -> list[dict[str, Any]]:
        from ft.tools.remote.predict import answered_rows

        return answered_rows(RemoteModel(self._name, options, self._reports), given_source(path), options)

    @contextmanager
    def _calling(self) -> Iterator[PythonCall]:
        with python_call() as call:
            self._reports.call = call
            yield call


class _Reports:
    """Hands the loaded model's events to the call that is under way."""

    call: PythonCall

    def __call__(self, event: Event) -> None:
        self.call.report(event)


def _as_rows(data: Any) -> list[Any]:
    if is_table(data) or hasattr(data, "tolist"):
        data = rows_of(data, "data")
    elif isinstance(data, Mapping) or not isinstance(data, Iterable):  # a Dataset's column is only iterable
        raise UserError("data", f"{quoted(data)} is not a list of rows", "put a single one in a list")
    return list(map(_as_row, data))


def _as_row(entry: Any) -> Any:
    if isinstance(entry, list | tuple):
        return {"messages": entry}
    return entry if isinstance(entry, Mapping | Exception) else {"prompt": entry}


def _with_given_values(answered: dict[str, Any], given: Mapping[Any, Any]) -> dict[str, Any]:
    """The caller's own objects, such as dates and pictures, and not their text."""
    names = set(map(str, given))
    return {**given, **{name: value for name, value in answered.items() if name not in names}}
