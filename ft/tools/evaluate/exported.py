"""An export in its own runtime: a GGUF file in llama.cpp's server, or a merged folder in plain transformers.

Questions go through the export's own template and tokenizer, without the run's system prompt where that is its default.
"""

import json
import secrets
import socket
import subprocess
import tempfile
import time
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import environ
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ft.engine.core.example import Example
from ft.engine.data.media import ATTACHMENTS, Attachment, attachments_of, in_parts
from ft.engine.data.messages import Message
from ft.engine.model.modalities import plain_processor
from ft.engine.model.towers import auto_class, saved_class
from ft.errors import RunError, UserError, brief
from ft.tools.llama_cpp import PROJECTOR_PREFIX, find_server

Tools = list[dict[str, Any]] | None
_FORCING_BIAS = 1000.0
_LINES_OF_LOG = 4


class Runtime(ABC):
    @abstractmethod
    def answer(self, prompt: str | list[Message], tools: Tools, limit: int) -> tuple[list[int], bool]:
        """The greedy answer's tokens, and whether the runtime ended it."""

    @abstractmethod
    def log_probs(self, example: Example) -> np.ndarray:
        """Of its supervised tokens."""

    def totals(self, examples: list[Example]) -> list[float]:
        return [float(self.log_probs(example).sum()) for example in examples]


@dataclass(frozen=True)
class Export:
    path: Path
    server: Path | None  # for a GGUF file

    @classmethod
    def find(cls, path: Path, llama_cpp: Path | None) -> "Export":
        files = [path] if path.suffix.lower() == ".gguf" and path.is_file() else sorted(path.glob("*.gguf"))
        files = [file for file in files if not file.name.startswith(PROJECTOR_PREFIX)]
        if len(files) == 1:
            return cls(files[0], find_server(llama_cpp, "--export"))
        if files or not (path / "config.json").is_file():
            raise UserError(
                "--export", f"{path} is not one export", "name a .gguf file, or a folder that `ft export` wrote"
            )
        return cls(path, None)

    @contextmanager
    def running(
        self, longest: int, device: str, *, trust_remote_code: bool, media: tuple[str, ...]
    ) -> Iterator[Runtime]:
        if self.server is None:
            yield _Transformers(self.path, device, trust_remote_code, media=media)
        else:
            with _LlamaServer.started(self.server, self.path, longest) as server:
                yield server


class _Transformers(Runtime):
    def __init__(self, folder: Path, device: str, trust_remote_code: bool, *, media: tuple[str, ...]) -> None:
        from transformers import AutoConfig, AutoTokenizer

        own = {"trust_remote_code": trust_remote_code}
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder, **own)
            config = AutoConfig.from_pretrained(folder, **own)
            loader = saved_class(config) if media else auto_class(config)
            self.processor = plain_processor(media, str(folder), config, own)
            self.model = loader.from_pretrained(folder, dtype="auto", device_map={"": device}, **own)
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(str(folder), f"transformers cannot load it ({brief(error)})", "export it again") from None

    def answer(self, prompt: str | list[Message], tools: Tools, limit: int) -> tuple[list[int], bool]:
        if isinstance(prompt, str):
            inputs = self.tokenizer(prompt, return_tensors="pt")
        elif self.processor:
            parts = [in_parts(message, Attachment.transformers_part) for message in prompt]
            options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
            inputs = self.processor.apply_chat_template(parts, tools=tools, **options)
        else:
            inputs = self.tokenizer.apply_chat_template(prompt, tools, add_generation_prompt=True, return_tensors="pt")
        greedy = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": limit, "pad_token_id": 0}
        ids = inputs["input_ids"].to(self.model.device)
        given = dict(inputs.to(self.model.device)) if self.processor else {"input_ids": ids}
        whole = self.model.generate(**given | {"attention_mask": torch.ones_like(ids)}, **greedy)
        tokens = whole[0, ids.shape[1] :].tolist()
        return tokens, tokens[-1] in np.atleast_1d(self.model.generation_config.eos_token_id)

    @torch.no_grad()
    def log_probs(self, example: Example) -> np.ndarray:
        ids = torch.from_numpy(example.tokens).to(self.model.device).long()
        wanted = torch.from_numpy(example.supervised[1:]).to(self.model.device)
        logits = self.model(input_ids=ids[None], use_cache=False).logits[0, :-1][wanted].float()
        return -torch.nn.functional.cross_entropy(logits, ids[1:][wanted], reduction="none").cpu().double().numpy()


@dataclass(frozen=True)
class _LlamaServer(Runtime):
    port: int
    key: str

    @classmethod
    @contextmanager
    def started(cls, program: Path, file: Path, longest: int) -> Iterator["_LlamaServer"]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            server = cls(probe.getsockname()[1], secrets.token_hex(16))
        options = {
            "--model": file,
            "--host": "127.0.0.1",
            "--port": server.port,
            "--ctx-size": longest + 64,
            "--parallel": 1,
        }
        if (projector := file.with_name(PROJECTOR_PREFIX + file.name)).is_file():
            options["--mmproj"] = projector
        command = [str(program), "--jinja", *(str(word) for option in options.items() for word in option)]
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            with subprocess.Popen(command, env=environ | {"LLAMA_API_KEY": server.key}, **streams) as process:
                try:
                    while not server._is_ready():
                        if process.poll() is not None:
                            log.seek(0)
                            said = "\n  ".join(line[:300] for line in log.read().splitlines()[-_LINES_OF_LOG:])
                            raise RunError(f"llama.cpp cannot serve {file.name}. It said:\n  {said}")
                        time.sleep(0.05)
                    yield server
                finally:
                    process.kill()

    def answer(self, prompt: str | list[Message], tools: Tools, limit: int) -> tuple[list[int], bool]:
        asked: Any = prompt
        if not isinstance(prompt, str):
            turns = [in_parts(x, lambda own: own.openai_part()) if ATTACHMENTS in x else x for x in prompt]
            asked = self._ask("/apply-template", messages=turns, **({"tools": tools} if tools else {}))["prompt"]
        if attachments := attachments_of(prompt):
            encoded = [each.data_url().partition(",")[2] for each in attachments]
            asked = {"prompt_string": asked, "multimodal_data": encoded}
        reply = self._ask("/completion", prompt=asked, n_predict=limit, temperature=0, return_tokens=True)
        return reply["tokens"], reply["stop_type"] != "limit"

    def log_probs(self, example: Example) -> np.ndarray:
        """The server scores only what it samples, so each token is forced in turn. It reports the unforced chance."""
        tokens = example.tokens.tolist()

        def log_prob(at: int) -> float:
            forced = {"logit_bias": [[tokens[at], _FORCING_BIAS]], "n_predict": 1, "n_probs": 1, "temperature": 0}
            return self._ask("/completion", prompt=tokens[:at], **forced)["completion_probabilities"][0]["logprob"]

        return np.array([log_prob(at) for at in np.flatnonzero(example.supervised).tolist()])

    def _is_ready(self) -> bool:
        with suppress(RunError):
            return bool(self._ask("/health"))
        return False

    def _ask(self, path: str, **body: Any) -> Any:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}", json.dumps(body).encode() if body else None, headers
        )
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
                return json.load(reply)
        except (OSError, ValueError) as error:
            detail = error.read().decode(errors="replace")[:300] if hasattr(error, "read") else brief(error)
            raise RunError(f"llama.cpp's server failed ({detail}).") from None
