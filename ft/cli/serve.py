import ipaddress
import socket
from typing import Annotated

import typer

from ft.cli.options import MODEL_HELP, AcceptChanges
from ft.cli.status import StatusLine
from ft.cli.terminal import new_console, print_table
from ft.engine.core.events import Notice
from ft.engine.core.imports import heavy_imports
from ft.errors import UserError
from ft.tools.stored import open_run_or_model

_SECONDS_TO_FINISH = 5


def serve(
    names: Annotated[list[str], typer.Argument(metavar="MODEL...", help=MODEL_HELP)],
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="FT_API_KEY", help="Refuse requests without this key.")
    ] = None,
    accept_changes: AcceptChanges = False,
) -> None:
    """Offer models, and the base of each run, through OpenAI's API, for trials and small loads."""
    named = [open_run_or_model(name, accept_changes=accept_changes) for name in names]
    with _listening(host, port) as listener, StatusLine() as status:
        address, port = listener.getsockname()[:2]
        if not (api_key or ipaddress.ip_address(address).is_loopback):
            status(Notice(f"Warning: whoever can reach {host} can use these models. Set `--api-key` or FT_API_KEY."))
        with heavy_imports():
            import uvicorn

            from ft.tools.serve.app import make_app
            from ft.tools.serve.models import offer, open_all
            from ft.tools.serve.worker import Worker

        opened = open_all(named, status)
        models = offer(opened)
        for served in models[: len(opened)]:
            served.host.start()
        with Worker(status) as worker:
            status.clear()
            rows = [(each.name, f"up to {each.host.room.longest:,} tokens") for each in models]
            print_table(new_console(), f"Serving at http://{f'[{host}]' if ':' in host else host}:{port}/v1", rows)
            options = {"log_level": "warning", "timeout_graceful_shutdown": _SECONDS_TO_FINISH}
            uvicorn.Server(uvicorn.Config(make_app(models, worker, api_key), **options)).run([listener])  # type: ignore[arg-type]


def _listening(host: str, port: int) -> socket.socket:
    """Takes the port before the weights load, so that a taken one costs no wait."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError) as error:
        cause = f"cannot listen here ({getattr(error, 'strerror', None) or error})"
        raise UserError(f"{host}:{port}", cause, "choose another `--port` or `--host`") from None
