"""`ft serve` through other people's libraries, which `make test-clients` installs. The model is random."""

import os
from importlib.util import find_spec
from typing import Literal
from unittest import mock

import openai
import pytest
from pydantic import BaseModel

from tests.servers import serving

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ("instructor", "langchain_openai", "agents"))), reason="run `make test-clients`"
)
WITHOUT_TRACING = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
}


class Pet(BaseModel):
    """An animal."""

    kind: Literal["cat", "dog"]
    is_fed: bool


@pytest.fixture(scope="module")
def server(long_model, tmp_path_factory):
    """The libraries are imported only inside the tests, once their tracing is off."""
    cache = {"FT_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
    with mock.patch.dict(os.environ, WITHOUT_TRACING | cache), serving({"pets": long_model}) as running:
        yield running


@pytest.mark.parametrize("mode", ["TOOLS", "JSON_SCHEMA", "RESPONSES_TOOLS"])
def test_instructor(server, mode):
    import instructor

    client = instructor.from_openai(server.client, mode=instructor.Mode[mode])
    asked = [{"role": "user", "content": "A cat."}]
    assert isinstance(client.create(model="pets", response_model=Pet, messages=asked, max_retries=0), Pet)


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(server, use_responses_api):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="pets", base_url=server.url, api_key="key", use_responses_api=use_responses_api)
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Pet, method=method).invoke("A cat."), Pet)
    first, *others = model.bind_tools([Pet], tool_choice="any").stream("A cat.")
    (call,) = sum(others, first).tool_calls
    assert Pet(**call["args"])


@pytest.mark.parametrize("kind", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_an_agent_calls_its_tool_and_gives_its_output_type(server, kind, is_streamed):
    import asyncio

    import agents

    agents.set_tracing_disabled(True)
    fed = []

    @agents.function_tool(is_enabled=lambda *unused: not fed)
    def feed(kind: Literal["cat", "dog"]) -> str:
        """Feeds an animal."""
        fed.append(kind)
        return "Done."

    async def output():
        async with openai.AsyncOpenAI(base_url=server.url, api_key="key") as client:
            model = getattr(agents, kind)("pets", client)
            settings = agents.ModelSettings(tool_choice="required")
            agent = agents.Agent(
                "Keeper", instructions="Feed it.", model=model, model_settings=settings, tools=[feed], output_type=Pet
            )
            if not is_streamed:
                return (await agents.Runner.run(agent, "A cat.")).final_output
            result = agents.Runner.run_streamed(agent, "A cat.")
            async for _ in result.stream_events():
                pass
            return result.final_output

    assert isinstance(asyncio.run(output()), Pet)
    assert fed in (["cat"], ["dog"])
