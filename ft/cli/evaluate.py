from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from ft.api import commands
from ft.api.commands import Caller
from ft.cli.options import (
    AcceptChanges,
    ApiKeyEnv,
    Concurrency,
    Json,
    LlamaCppFolder,
    ModelName,
    SchemaFile,
    Trust,
    Url,
)
from ft.cli.status import StatusLine
from ft.cli.terminal import near, new_console, only_json_on_stdout, plain, print_json, print_table, spent
from ft.engine.core.imports import heavy_imports
from ft.tools.evaluate import shown
from ft.tools.options import USUAL_REQUESTS

_SHOWN_CHARACTERS = 160
_SHOWN_LABELS = 10
_SHOWN_CONFUSIONS = 5
_SHOWN_PLACES = 20


def evaluate(
    model: ModelName,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="Rows to use instead of those that the run held out.")
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Compare with this model, and not with the run's base.")
    ] = None,
    samples: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="Sample K answers to each row, for pass@K and mean scores.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, max=10, metavar="T", help="For --samples; else the run's own, or 1.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="For --samples.")] = 0,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Use at most N rows.")] = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Cut answers off here, and not a little past the expected length."),
    ] = None,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Leave out rows of --data that are bad or too long, and count them.")
    ] = False,
    checkpoint: Annotated[
        int | None, typer.Option(min=0, metavar="STEP", help="Take this checkpoint, and not the run's model.")
    ] = None,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Another system prompt than the run's; an empty one is none.")
    ] = None,
    schema: SchemaFile = "auto",
    metric: Annotated[
        list[str] | None, typer.Option(metavar="FILE.py:FUNCTION", help="Also score each answer with your function.")
    ] = None,
    tasks: Annotated[str, typer.Option(metavar="A,B", help="Also run these tasks of lm-evaluation-harness.")] = "",
    export: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Also score this export, in the runtime that it is for.")
    ] = None,
    llama_cpp: LlamaCppFolder = None,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="Print N answers that changed or are wrong.")] = 3,
    as_json: Json = False,
    url: Url = None,
    api_key_env: ApiKeyEnv = None,
    concurrency: Concurrency = USUAL_REQUESTS,
    accept_changes: AcceptChanges = False,
    trust: Trust = False,
) -> None:
    """Score a model on held-out rows. A run is compared with its base, or with another model."""
    with only_json_on_stdout(as_json), StatusLine() as status:
        found = commands.evaluate(
            model,
            Caller(status, heavy_imports),
            data=data,
            against=against,
            samples=samples,
            temperature=temperature,
            seed=seed,
            limit=limit,
            max_new_tokens=max_new_tokens,
            skip_bad_rows=skip_bad_rows,
            checkpoint=checkpoint,
            system=system,
            schema=schema,
            metric=metric,
            tasks=tasks,
            export=export,
            llama_cpp=llama_cpp,
            url=url,
            api_key_env=api_key_env,
            concurrency=concurrency,
            accept_changes=accept_changes,
            trust=trust,
        )
    summary = found.summary
    if as_json:
        print_json(summary)
        return
    console = new_console()
    table = [("", *shown.titles(summary).values()), *shown.figure_rows(summary, with_intervals=True)]
    print_table(console, f"{shown.heading(summary)}; 95% intervals in brackets", table)
    console.print(plain("\n".join(["", *shown.caveats(summary), *shown.verdicts(summary)])), soft_wrap=True)
    if summary["labels"]:
        _print_labels(console, summary["labels"]["tuned"])
    is_against = bool(summary["against"])
    for verdict, line in shown.notable_answers(found.answers, show, worse_first=is_against):
        _print_answer(console, verdict, line)
    if is_against and summary["changes"] and (worse := summary["changes"]["worse"]):
        more = f", and {len(worse) - _SHOWN_PLACES:,} more" * (len(worse) > _SHOWN_PLACES)
        places = ", ".join(str(near(Path(where))) for where in worse[:_SHOWN_PLACES])
        console.print(plain(f"\nThe rows that got worse: {places}{more}"), soft_wrap=True)
    if tokens := spent(summary["remote_tokens"]):
        console.print(plain(f"\n{tokens.strip()}"), soft_wrap=True)
    if summary["saved"] and found.answers:
        saved = near(Path(summary["saved"]))
        console.print(plain(f"\nAll {len(found.answers):,} answers are in {saved}"), soft_wrap=True)


def _print_labels(console: Console, labels: dict[str, Any]) -> None:
    classes, scores = shown.weakest_first(labels), ("precision", "recall", "f1")
    rows = [
        (_one_line(name), own["rows"], *(shown.written(own[score], own["intervals"][score]) for score in scores))
        for name, own in classes[:_SHOWN_LABELS]
    ]
    more = f"The {_SHOWN_LABELS} weakest of {len(classes)} labels; `ft report` has all"
    title = more if len(classes) > _SHOWN_LABELS else "The tuned model's labels"
    print_table(console, f"\n{title}", [("", "rows", "precision", "recall", "F1"), *rows])
    if confusions := labels["confusions"][:_SHOWN_CONFUSIONS]:
        lines = [
            (each["rows"], f"{_one_line(each['expected'])} as {_one_line(each['predicted'])}") for each in confusions
        ]
        print_table(console, "\nIts commonest confusions", lines)
    kept = [
        (f"{x['threshold']:g}", shown.written(x["share"]), shown.written(x["accuracy"], x["interval"]))
        for x in labels["confidence"]
    ]
    print_table(console, "\nIf only confident answers are kept", [("confidence from", "kept", "right"), *kept])


def _print_answer(console: Console, verdict: str, line: dict[str, Any]) -> None:
    texts = {"prompt": shown.last_words(line["prompt"]) or None, "expected": line["expected"]}
    texts |= {side: shown.answer_of(line[side]) for side in shown.sides(line)}
    rows = [(name, _one_line(text)) for name, text in texts.items() if text is not None]
    print_table(console, f"\n{verdict.capitalize()}: {near(Path(line['where']))}", rows)


def _one_line(text: str) -> str:
    text = text.strip().replace("\n", "\\n")
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."
