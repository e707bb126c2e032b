import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ft.api import commands
from ft.api.commands import Caller
from ft.cli.options import AcceptChanges, ModelName, SchemaFile, Trust
from ft.cli.status import StatusLine
from ft.cli.terminal import plain, print_error
from ft.engine.core.imports import heavy_imports
from ft.errors import UserError
from ft.tools.options import AnswerOptions

if TYPE_CHECKING:
    from ft.engine.data.pictures.picture import Picture
    from ft.tools.chat import Conversation

_HELP = "/base and /tuned switch the model, /again asks the last question again, /clear starts anew, /exit ends."


class _Interrupted(BaseException):
    """Not an `Exception`, which a library might catch."""


def chat(
    model: ModelName,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Print one answer, and end.")] = None,
    image: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="A picture to ask about. It may be repeated.")
    ] = None,
    base: Annotated[bool, typer.Option("--base", help="Start with the base model.")] = False,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Another system prompt than the one it was trained with.")
    ] = None,
    schema: SchemaFile = "auto",
    max_new_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="Cut an answer off here.")] = 512,
    temperature: Annotated[float, typer.Option(min=0, max=10, metavar="T", help="0 is greedy.")] = 0.0,
    accept_changes: AcceptChanges = False,
    trust: Trust = False,
) -> None:
    """Talk to the tuned model, with the template and system prompt that it was trained with."""
    named = commands.find(model, accept_changes=accept_changes, trust=trust)
    options = AnswerOptions.of(
        base=base, system=system, schema=schema, max_new_tokens=max_new_tokens, temperature=temperature
    )
    if prompt is not None and not (prompt.strip() or image):
        raise UserError("--prompt", "it is empty", "give the text to answer")
    with heavy_imports():
        from ft.tools.chat import Conversation

    with StatusLine() as status:
        runner = commands.new_runner(named, Caller(status, heavy_imports), ("pictures",) if image else ())
        conversation = Conversation(runner, options)
        pictures = [_picture(conversation, path) for path in image or ()]
        prompt = conversation.task.question if pictures and prompt is None else prompt
        conversation.show_tool_use = lambda kind, text: status.console.print(plain(f"{kind}: {text}", "dim"))
        conversation.switch(options.side)
        status.clear()
        if prompt is not None:
            _answer(conversation, prompt, pictures, status)
            return
        _introduce(conversation, status)
        _converse(conversation, pictures, status)


def _picture(conversation: "Conversation", path: str) -> "Picture":
    """The picture at this path, once it is known to be usable."""
    from ft.engine.data.pictures.sources import picture_in
    from ft.engine.data.read.record import BadRow

    if not (media := conversation.trained.base.media):
        raise UserError(path, "this conversation takes only text", "start it with `--image`")
    try:
        if not (picture := picture_in(path, Path.cwd())):
            raise BadRow("no picture is named", "give its path")
        media.add(picture)
    except BadRow as problem:
        raise UserError(path[:200], problem.cause, problem.fix.replace("the data file", "this folder")) from None
    return picture


def _introduce(conversation: "Conversation", status: StatusLine) -> None:
    task, toolbox = conversation.task, conversation.toolbox
    runs = "them, with your own rights" if toolbox else "none"
    pattern = task.columns[0].get("prompt", "") if task.columns else ""
    lines = [
        task.system and f"System prompt: {task.system}",
        task.tools and f"The model is offered the {len(task.tools)} tools of its training; ft runs {runs}.",
        toolbox and toolbox.has_environments and "Each conversation resets the environment with the data's first row.",
        "{" in pattern and f"Its prompts in training had the form {pattern!r}",
        not task.is_chat and "It was not trained on chats, so it continues each line by itself.",
        _HELP,
        conversation.trained.spec.media and "/image FILE adds a picture to the next question.",
    ]
    status.console.print(plain("\n".join(map(str, filter(None, lines))), "dim"), soft_wrap=True)


def _converse(conversation: "Conversation", waiting: list["Picture"], status: StatusLine) -> None:
    question, pictures, turns_before = "", list["Picture"](), list(conversation.turns)
    for line in _lines(conversation):
        try:
            match line.strip():
                case "/exit" | "/quit":
                    return
                case "/base" | "/tuned" as command:
                    conversation.switch("base" if command == "/base" else "tuned")
                    status.clear()
                case "/clear":
                    conversation.turns, question = [], ""
                case "/again" if question:
                    conversation.turns = turns_before
                    with _interruptible():
                        _answer(conversation, question, pictures, status)
                case command if command.startswith("/image "):
                    waiting.append(_picture(conversation, command.removeprefix("/image ").strip().strip("'\"")))
                case command if command[1:].isalpha() and command[0] == "/":
                    status.console.print(plain(_HELP, "dim"), soft_wrap=True)
                case command if command:
                    question, pictures, waiting, turns_before = line, waiting, [], conversation.turns
                    with _interruptible():
                        _answer(conversation, line, pictures, status)
        except _Interrupted:
            status.clear()
            print()
        except UserError as error:
            if not sys.stdin.isatty():
                raise
            print_error(str(error))


@contextmanager
def _interruptible() -> Iterator[None]:
    """On a terminal, Ctrl-C drops the answer that is being written, and the conversation goes on."""

    def interrupt(*unused: object) -> None:
        raise _Interrupted

    if not sys.stdin.isatty():
        yield
        return
    usual = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


def _lines(conversation: "Conversation") -> Iterator[str]:
    is_typed = sys.stdin.isatty() and sys.stdout.isatty()
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing and history)
    with suppress(EOFError):
        while True:
            yield input(f"\n{conversation.side}> " if is_typed else "")
    if is_typed:
        print()


def _answer(conversation: "Conversation", text: str, pictures: list["Picture"], status: StatusLine) -> None:
    def show(piece: str) -> None:
        # A program that reads the answer gets it as it is. A terminal would obey its control characters.
        print(plain(piece).plain if sys.stdout.isatty() else piece, end="", flush=True)

    conversation.ask(text, show, pictures)
    print(flush=True)
    if conversation.was_cut_off:
        status.console.print(plain("(cut off; `--max-new-tokens` allows more)", "dim"))
