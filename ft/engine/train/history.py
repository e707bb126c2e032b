"""What a model has been trained on, and a stored run's own split."""

import hashlib
from itertools import takewhile
from pathlib import Path

from ft.engine.core.events import Notice, Report
from ft.engine.data.corpus import Corpus
from ft.engine.data.read.inputs import Input
from ft.engine.data.split import History
from ft.engine.methods.episodes.toolbox import Toolbox
from ft.engine.model.base import Base
from ft.engine.store.cache import digest
from ft.engine.store.folder import PROMPTS
from ft.engine.store.prompts import PromptDigests
from ft.engine.store.run import StoredRun
from ft.engine.store.spec import ModelSpec
from ft.engine.train.rows import read_corpus
from ft.errors import UserError
from ft.recipes.schema import Recipe

_UNKNOWN = PromptDigests(is_complete=False)


def prompts_of_model(spec: ModelSpec, base: Base, report: Report) -> PromptDigests:
    """What its weights and its adapter were trained on, where they come from a run or from an export of one."""
    found = PromptDigests()
    for folder in filter(None, (Path(spec.weights.name), spec.saved_adapter)):
        if folder.is_absolute():
            found |= _prompts_of_folder(folder, base, report)
    return found


def prompts_of_run(run: StoredRun, base: Base, report: Report) -> PromptDigests:
    """With those of the runs under it. If it has stored none, its data is read again with `base`'s tokenizer."""
    if stored := PromptDigests.read(run.path):
        return stored
    history = history_of(run, None, base, report)
    lacks = f"{run.path} has no readable {PROMPTS}, and its data"
    try:
        if found := _read_again(run, history, base):
            return found
        everything = read_corpus(_with_data(run.recipe, eval=None, bad_rows="skip"), base, _silent, history)
    except UserError:
        report(Notice(f"Warning: {lacks} cannot be read. So a row that it trained on may be scored as unseen."))
        return history.digests | _UNKNOWN
    report(Notice(f"Warning: {lacks} has changed. So every row that is now in its files counts as trained."))
    return everything.prompts | _UNKNOWN


def history_of(run: StoredRun, stored: PromptDigests | None, base: Base, report: Report) -> History:
    """What gives a run the split that it started with. `stored` is its own file."""
    if not stored:
        return History(prompts_of_model(run.spec, base, report), split_by=run.record["split_by"])
    return History(stored, is_own=True, split_by=run.record["split_by"], scored=stored.held_out)


def corpus_of(
    run: StoredRun, base: Base, report: Report, recipe: Recipe | None = None, toolbox: Toolbox | None = None
) -> Corpus:
    """A run's rows, split as they were. `recipe` may have other settings, and only a `toolbox` gives prompts tools."""
    history = history_of(run, PromptDigests.read(run.path), base, report)
    return read_corpus(recipe or run.recipe, base, report, history, toolbox.offered if toolbox else None)


def _prompts_of_folder(folder: Path, base: Base, report: Report) -> PromptDigests:
    if run := StoredRun.that_made(folder):
        return prompts_of_run(run, base, report)
    if stored := PromptDigests.read(folder):
        return stored
    if not (folder / PROMPTS).exists():
        return PromptDigests()
    report(Notice(f"Warning: {folder / PROMPTS} is damaged. So a row that was trained on may be scored as unseen."))
    return _UNKNOWN


def _read_again(run: StoredRun, history: History, base: Base) -> PromptDigests | None:
    """None if the data is not the run's own, with or without rows appended."""
    recipe = _with_data(run.recipe, bad_rows="skip")
    corpus = read_corpus(recipe, base, _silent, history)
    if corpus.digest == run.record.get("data", corpus.digest):
        return corpus.prompts
    if not (rows := _rows_before_appending(corpus, run)):
        return None
    source = recipe.data.train[0]
    first_rows = source.model_copy(update={"max_rows": min(rows, source.max_rows or recipe.data.max_rows or rows)})
    return read_corpus(_with_data(recipe, train=[first_rows]), base, _silent, history).prompts


def _rows_before_appending(corpus: Corpus, run: StoredRun) -> int:
    """Looks for the line at which the run's only training file had the recorded digest. 0 if there is none."""
    file, *others = (each for part in corpus.train.parts for each in part.inputs)
    if others or file.source.split or file.kind not in ("json", "csv", "tsv"):
        return 0
    today = corpus.train.parts[0].content
    content = hashlib.sha256()
    with Path(file.name).open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            text = line.rstrip(b"\r\n")
            for piece in (text, line[len(text) :]):  # the last line may have had no end
                content.update(piece)
                parts = [[content.hexdigest()] if part.content == today else part.content for part in corpus.parts]
                if digest(parts) == run.record["data"]:
                    return _rows_up_to(file, number)
    return 0


def _rows_up_to(file: Input, line: int) -> int:
    return sum(1 for _ in takewhile(lambda record: record.number <= line, file.records(frozenset(), _silent)))


def _with_data(recipe: Recipe, **keys: object) -> Recipe:
    return recipe.model_copy(update={"data": recipe.data.model_copy(update=keys)})


def _silent(event: object) -> None:
    """The run has said all that there is to say of its rows."""
