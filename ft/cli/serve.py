import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from ft.cli.options import MODEL_HELP, AcceptChanges, Trust
from ft.cli.status import StatusLine
from ft.cli.terminal import new_console, print_table
from ft.engine.core.imports import heavy_imports
from ft.engine.core.stop import StopRequest
from ft.errors import UserError
from ft.tools.stored import open_run_or_model

if TYPE_CHECKING:
    from ft.tools.serve.models import Served


def serve(
    names: Annotated[list[str], typer.Argument(metavar="MODEL...", help=MODEL_HELP)],
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="FT_API_KEY", help="Refuse requests without this key.")
    ] = None,
    no_api_key: Annotated[bool, typer.Option("--no-api-key", help="Let anyone who can reach `--host` in.")] = False,
    accept_changes: AcceptChanges = False,
    trust: Trust = False,
) -> None:
    """Offer models, and the base of each run, through OpenAI's API, for trials and small loads."""
    address = _address_of(host, port)
    is_loopback = ipaddress.ip_address(address).is_loopback
    if api_key and no_api_key:
        raise UserError("--no-api-key", "there is a key, from `--api-key` or FT_API_KEY", "remove one of them")
    if not (is_loopback or api_key or no_api_key):
        fix = "set `--api-key KEY` or FT_API_KEY; or add `--no-api-key` if that is meant"
        raise UserError("--host", f"whoever can reach {address} could use these models", fix)
    named = [open_run_or_model(name, accept_changes=accept_changes, trust=trust) for name in names]
    with _listening(address, port) as listener, StatusLine() as status:
        with heavy_imports():
            from ft.tools.serve.access import Access
            from ft.tools.serve.app import Routes
            from ft.tools.serve.models import offer, open_all, start_all
            from ft.tools.serve.server import Server
            from ft.tools.serve.worker import Worker

        opened = open_all(named, status)
        models = offer(opened)
        start_all(models, len(opened))
        status.clear()
        stop = StopRequest(status, announces=False)
        with Worker(status) as worker, stop.deferred():
            url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
            print_table(new_console(), f"Serving at {url}", map(_row, models))
            Server(Routes(models, worker), Access(api_key, host, is_loopback), lambda: stop.number > 0).run([listener])
    raise typer.Exit(128 + stop.number)


def _row(served: "Served") -> tuple[str, str, str]:
    return (
        served.name,
        f"up to {served.host.room.longest:,} tokens",
        "" if served.place == served.name else served.place,
    )


def _address_of(host: str, port: int) -> str:
    with _explaining(host, port):
        return str(socket.getaddrinfo(host or "0.0.0.0", port, _family(host), socket.SOCK_STREAM)[0][4][0])


def _listening(address: str, port: int) -> socket.socket:
    """Takes the port before the weights load, so that a taken one costs no wait."""
    with _explaining(address, port):
        return socket.create_server((address, port), family=_family(address))


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


@contextmanager
def _explaining(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = f"cannot listen here ({getattr(error, 'strerror', None) or error})"
        raise UserError(f"{host}:{port}", cause, "choose another `--port` or `--host`") from None
