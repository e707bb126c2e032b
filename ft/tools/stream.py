"""A response while its tokens come."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ft.engine.data.functions import Tool
from ft.engine.data.render import Renderer
from ft.engine.data.response import Response
from ft.engine.generation.requests import Handle


@dataclass
class ResponseStream:
    """`response` has all that is sure so far. The other fields are the parser's arguments."""

    renderer: Renderer
    tools: list[Tool] | None = None
    stop_strings: Sequence[str] = ()
    verbatim: bool = False
    response: Response = field(default_factory=Response)

    def update(self, handle: Handle) -> None:
        """Cancels the row if its turn has ended."""
        # All of it is parsed again, because a character may be several tokens, and markup several characters.
        self.response = self.renderer.parse(
            handle.request.prompt,
            handle.completion.tokens,
            self.tools,
            stop_strings=self.stop_strings,
            verbatim=self.verbatim,
            is_growing=not handle.is_finished,
        )
        if self.response.is_complete:
            handle.cancel()
