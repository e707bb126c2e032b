"""The `ft` command. Each subcommand imports its heavy parts only once its input is known to be valid."""

import os
import signal
import sys
from collections.abc import Callable
from types import FrameType
from typing import Annotated, NoReturn

import typer

import ft
from ft.cli import (
    audit,
    bench,
    cache,
    canary,
    chat,
    check,
    doctor,
    evaluate,
    export,
    init,
    predict,
    report,
    run,
    schema,
    serve,
    sweep,
    synth,
)
from ft.cli.terminal import print_error
from ft.engine.core.output import surviving_closed_output
from ft.engine.core.stop import exit_despite_threads, stop_signals
from ft.engine.model.libraries import keep_bitsandbytes_off_the_hub
from ft.errors import RunError, UserError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
_COMMANDS: dict[str, Callable[..., None]] = {
    "synth": synth.synth,
    "init": init.init,
    "check": check.check,
    "run": run.run,
    "sweep": sweep.sweep,
    "eval": evaluate.evaluate,
    "audit": audit.audit,
    "chat": chat.chat,
    "predict": predict.predict,
    "serve": serve.serve,
    "export": export.export,
    "report": report.report,
    "schema": schema.schema,
    "cache": cache.cache,
    "doctor": doctor.doctor,
    "canary": canary.canary,
    "bench": bench.bench,
}
_LONG_WORK = ("synth", "run", "sweep", "eval", "audit", "predict", "serve", "export")
for name, command in _COMMANDS.items():
    app.command(name)(surviving_closed_output()(command) if name in _LONG_WORK else command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ft {ft.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Fine-tune language models from YAML recipes."""


def main() -> None:
    stopped_by = []

    def stop(number: int, frame: FrameType | None) -> None:
        stopped_by.append(number)
        raise KeyboardInterrupt

    _quieten_libraries()
    for number in {signal.SIGTERM, signal.SIGINT, *stop_signals()}:
        signal.signal(number, stop)
    try:
        app(prog_name="ft")
    except (UserError, RunError) as error:
        _leave(str(error), 2 if isinstance(error, UserError) else 1)
    except OSError as error:
        _leave(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except (SystemExit, KeyboardInterrupt) as leaving:
        if not stopped_by:
            exit_despite_threads(leaving.code if isinstance(leaving, SystemExit) and type(leaving.code) is int else 1)
            raise
        _leave("stopped before the end", 128 + stopped_by[0])


def _leave(message: str, status: int) -> NoReturn:
    with surviving_closed_output():
        print_error(message)
    exit_despite_threads(status)
    sys.exit(status)


def _quieten_libraries() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    keep_bitsandbytes_off_the_hub()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
