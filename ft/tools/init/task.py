"""What the data is for: the method, and which column plays which role."""

import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import get_args

from ft.engine.data.columns import Columns, map_columns
from ft.engine.data.model_written import added_columns, is_whole_prediction
from ft.engine.data.names import CONTEXT, LIKELY_ANSWERS, PICTURE_ANSWERS, SYNONYMS, fold, is_metadata
from ft.engine.data.read.record import BadRow
from ft.errors import UserError, suggest
from ft.recipes.methods import ANSWERS, PAIRS, PROMPTS, RATED, MethodSpec, usual_method
from ft.recipes.schema import Role
from ft.tools.init.survey import Survey

# Given a question and its possible answers, the likeliest first, it returns one of them.
Ask = Callable[[str, list[str]], str]
Roles = dict[str, str | list[str]]
# Names that describe a document, unless they are all that there is to predict.
_PREDICTABLE_METADATA = ("lang", "language", "author")
_WHICH_ANSWER = "Which column should the model learn to write?"


@dataclass(frozen=True)
class Task:
    """`columns` is empty where a run detects them better than a recipe can say; `reading` then says what it finds."""

    method: MethodSpec
    columns: Roles
    reading: str
    unused: tuple[str, ...] = ()
    is_text: bool = False
    labels: list[str] = field(default_factory=list)  # of a classification
    answer: str | None = None  # the column that a reward can compare with
    is_tokenized: bool = False

    @property
    def reference(self) -> str | None:
        """The column that holds the right answers to the prompts, if there is one."""
        return self.answer or next((name for name in self.unused if fold(name) in LIKELY_ANSWERS), None)


def find_task(survey: Survey, method: MethodSpec | None, answer: str | None, ask: Ask) -> Task:
    """What `ft predict` or `ft audit` added gives the answer away, so it has no role but as that answer."""
    added = added_columns(survey.columns)
    predictions = list(filter(is_whole_prediction, added))
    if answer is None and predictions and (method is None or method.rows is ANSWERS):
        answer = _beside_predictions(survey.without(*added), predictions, ask)
    kept = [] if answer is None else _named_answers(survey, answer, method)
    if kept and all(name in added or name in kept or is_metadata(name) for name in survey.columns):
        kept += predictions  # nothing else could be the prompt
    hidden = [name for name in added if name not in kept]
    task = _find_task(survey.without(*hidden), method, answer, ask)
    return replace(task, unused=(*task.unused, *hidden))


def _beside_predictions(own: Survey, predictions: list[str], ask: Ask) -> str | None:
    """The column to learn. None where the user's own columns are conversations, pairs or completions."""
    filled = {fold(name) for name, each in own.columns.items() if 2 * each.filled > own.rows}
    if filled & {*SYNONYMS["completion"], *SYNONYMS["messages"], *SYNONYMS["chosen"]}:
        return None
    answers = [*reversed(predictions), *_answer_columns(own, labels_only=False)]
    answers.sort(key=lambda name: fold(name) not in LIKELY_ANSWERS)
    return ask(_WHICH_ANSWER, answers) if answers[1:] else answers[0]


def _find_task(survey: Survey, method: MethodSpec | None, answer: str | None, ask: Ask) -> Task:
    if column := survey.picture_column:
        return _picture_task(survey, column, method, answer, ask)
    _refuse_missing_header(survey)
    if answer is not None:
        named = _named_answers(survey, answer, method)
        if method and method.rows.sides:
            raise UserError("--answer", f"this does not apply to `{method}`", "remove it")
        return _table_task(survey, method or usual_method(ANSWERS), named)
    _refuse_empty_answers(survey)
    problem = None
    for candidate in [method] if method else _likely_methods(survey):
        try:
            task = _detected(survey, candidate)
        except BadRow as error:
            problem = error
            continue
        if not (task.is_text and _answer_columns(survey, labels_only=True)):
            return task
    if method and method.has_teacher and not (method.generates or _answer_columns(survey, labels_only=False)):
        return _find_task(survey, method.on_policy, answer, ask)  # with no answers, the student writes its own
    if not (rows := (method or usual_method(ANSWERS)).rows).sides:
        if answers := _answer_columns(survey, labels_only=False):
            chosen = ask(_WHICH_ANSWER, answers) if answers[1:] else answers[0]
            return _table_task(survey, method or usual_method(ANSWERS), [chosen])
        if len(texts := _text_columns(survey)) == 1:
            is_prompt = rows is PROMPTS or (not method and fold(texts[0]) in SYNONYMS["prompt"])
            roles: Roles = {"prompt" if is_prompt else "text": texts[0]}
            return _with_roles(survey, method or usual_method(PROMPTS if is_prompt else ANSWERS), roles)
    assert problem is not None
    fix = "name the column to learn with `--answer COLUMN`" if rows is ANSWERS else problem.fix
    raise UserError(survey.path, problem.cause, fix)


def _named_answers(survey: Survey, answer: str, method: MethodSpec | None) -> list[str]:
    """The columns that `--answer` names. One column's name may itself have a comma."""
    names = {fold(name): name for name in survey.columns} | {name: name for name in survey.columns}
    found = []
    for name in [answer] if fold(answer) in names else map(str.strip, answer.split(",")):
        if fold(name) not in names:
            raise UserError("--answer", f"the data has no column `{name}`", suggest(name, survey.columns))
        found.append(names.get(name) or names[fold(name)])
    if len(set(found)) < len(found):
        raise UserError("--answer", "a column is listed twice", "list each once")
    if len(found) > 1 and method and method.rows is not ANSWERS:
        raise UserError("--answer", f"several columns do not apply to `{method}`", "remove `--method`")
    return found


def _with_answers(survey: Survey, method: MethodSpec, roles: Roles, answers: list[str]) -> Task:
    if method.rows is ANSWERS:
        roles = roles | {"completion": answers if len(answers) > 1 else answers[0]}
    return replace(_with_roles(survey, method, roles), answer=answers[0] if len(answers) == 1 else None)


def _picture_task(survey: Survey, column: str, method: MethodSpec | None, answer: str | None, ask: Ask) -> Task:
    """The other columns make a task as they would alone, unless none of them is a question."""
    rest = survey.without(column)
    usable = [name for name, each in rest.columns.items() if 2 * each.filled > rest.rows and not is_metadata(name)]
    folded = {fold(name): name for name in rest.columns}
    answers = _named_answers(rest, answer, method) if answer else []
    is_pairs = bool(folded.keys() & SYNONYMS["chosen"])
    texts = [name for name in _text_columns(rest) if name not in answers and fold(name) not in PICTURE_ANSWERS]
    if folded.keys() & {*SYNONYMS["prompt"], *SYNONYMS["messages"]} or (texts and usable[1:] and not is_pairs):
        task = _find_task(rest, method, answer, ask)
        if not task.columns and fold(column) in SYNONYMS["images"]:
            return task
        return replace(_with_roles(survey, task.method, {"images": column, **task.columns}), answer=task.answer)
    if is_pairs or (method and method.rows.sides):
        return _with_roles(survey, method or usual_method(PAIRS), {"images": column})
    method = method or usual_method(ANSWERS)
    if not (usable or answers) and method.rows is ANSWERS:
        fix = "add a column with the answers, or sort the pictures into a folder for each class"
        raise UserError(survey.path, "there is nothing to learn of these pictures", fix)
    usable.sort(key=lambda name: (fold(name) not in PICTURE_ANSWERS, not rest.columns[name].is_labels))
    answers = answers or ([ask(_WHICH_ANSWER, usable)] if usable[1:] else usable)
    return _with_answers(survey, method, {"images": column}, answers)


def _likely_methods(survey: Survey) -> list[MethodSpec]:
    has_verdicts = any(fold(name) in SYNONYMS["label"] and each.is_verdicts for name, each in survey.columns.items())
    return list(map(usual_method, [PAIRS, *[RATED] * has_verdicts, ANSWERS]))


def _detected(survey: Survey, method: MethodSpec) -> Task:
    """The first row decides. A later one of no known shape is a bad row, which the trial of the recipe finds."""
    first, *others = survey.shapes.values()
    mappings: list[Columns] = [map_columns(first, None, method, survey.path)]
    for fields in others:
        with suppress(BadRow):
            mappings.append(map_columns(fields, None, method, survey.path))
    roles: list[Roles] = [{role: column.written for role, column in each.roles.items()} for each in mappings]
    if all(each == roles[0] for each in roles) and set(roles[0]) <= set(get_args(Role)):
        return _with_roles(survey, method, roles[0])
    reading = "; ".join(dict.fromkeys(map(str, mappings)))
    is_text, is_tokenized = (all(role in each for each in roles) for role in ("text", "input_ids"))
    return Task(method, {}, reading, mappings[0].unused, is_text, is_tokenized=is_tokenized)


def _with_roles(survey: Survey, method: MethodSpec, roles: Roles) -> Task:
    fields = dict.fromkeys(survey.columns, "")
    try:
        mapping = map_columns(fields, roles, method, survey.path)
    except BadRow as problem:
        if "images" not in roles:
            raise
        raise UserError(survey.path, problem.cause, problem.fix) from None
    completion = roles.get("completion")
    answer = survey.columns.get(completion) if method.rows is ANSWERS and isinstance(completion, str) else None
    labels = sorted(answer.values or ()) if answer and answer.is_labels else []
    return Task(method, roles, str(mapping), mapping.unused, "text" in roles, labels)


def _table_task(survey: Survey, method: MethodSpec, answers: list[str]) -> Task:
    """The prompt is the columns of free text, or else the longest other one."""
    special = (*SYNONYMS["system"], *SYNONYMS["tools"])
    others = [name for name in survey.columns if name not in answers and fold(name) not in special]
    if not others:
        raise UserError(survey.path, f"there is no column beside `{', '.join(answers)}` to be the prompt", "add one")
    texts = [name for name in _text_columns(survey) if name in others and fold(name) not in LIKELY_ANSWERS]
    order = list(survey.columns)
    first_answer = min(map(order.index, answers))
    texts = [name for name in texts if order.index(name) < first_answer] or texts  # later ones are remarks
    if len(texts) > 1 and not set("".join(texts)) & set("{}"):
        prompt = "\n\n".join(f"{{{name}}}" for name in texts)
    else:
        prompt = max(texts or others, key=lambda name: survey.columns[name].mean_length)
    return _with_answers(survey, method, {"prompt": prompt}, answers)


def _text_columns(survey: Survey) -> list[str]:
    filled = {name: each for name, each in survey.columns.items() if 2 * each.filled > survey.rows}
    return [name for name, each in filled.items() if each.is_words and not each.is_labels and not is_metadata(name)]


def _answer_columns(survey: Survey, *, labels_only: bool) -> list[str]:
    """The likeliest first: by name, then labels, then from the right."""
    columns = survey.columns
    usable = [
        name
        for name, each in columns.items()
        if 2 * each.filled > survey.rows
        and fold(name) not in (*SYNONYMS["prompt"], *SYNONYMS["system"], *SYNONYMS["tools"])
        and (not is_metadata(name) or (len(columns) == 2 and fold(name) in _PREDICTABLE_METADATA))
    ]
    texts = _text_columns(survey)
    # With a single column of text and nothing that is named as a prompt, that text is the prompt.
    has_prompt = any(fold(name) in SYNONYMS["prompt"] for name in columns)
    is_pair = len(columns) == 2 and all(each.is_words for each in columns.values())
    if not has_prompt and usable:
        named = [name for name in usable if fold(name) in LIKELY_ANSWERS]
        inputs = [name for name in texts or usable if name not in named]
        usable = [name for name in usable if name not in inputs[:1]] if inputs or is_pair or usable[1:] else []
    if labels_only:
        usable = [name for name in usable if columns[name].is_labels]
    return sorted(usable, key=lambda name: (fold(name) in LIKELY_ANSWERS, columns[name].is_labels))[::-1]


def lookalikes(labels: list[str]) -> list[str]:
    """Labels that differ only in letter case, in punctuation at the end, or in how Unicode spells them."""
    groups: dict[str, list[str]] = {}
    for label in labels:
        groups.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip(".! "), []).append(label)
    return next((group for group in groups.values() if len(group) > 1), [])


def _refuse_empty_answers(survey: Survey) -> None:
    """Else a table whose labels are not filled in yet would be taken for plain text."""
    columns = {name: each for name, each in survey.columns.items() if not is_metadata(name)}
    if len(columns) == 2 and len(survey.shapes) == 1:
        name, column = list(columns.items())[1]
        if 2 * column.filled <= survey.rows and fold(name) not in (*SYNONYMS["system"], *SYNONYMS["tools"], *CONTEXT):
            cause = f"`{name}` is empty in {survey.rows - column.filled:,} of {survey.rows:,} rows"
            raise UserError(survey.path, cause, "fill it in, or remove those rows or the column")


def _refuse_missing_header(survey: Survey) -> None:
    for name, column in survey.columns.items():
        is_known = any(fold(name) in names for names in (*SYNONYMS.values(), LIKELY_ANSWERS))
        if column.is_labels and name in (column.values or ()) and not is_known:
            cause = f"the first row looks like data and not like a header, because `{name}` is also a value"
            raise UserError(survey.path, cause, "add a first row that names the columns, such as: text,label")
