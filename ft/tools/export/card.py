"""The model card. It may be published, so it holds no row of the data, and of the recipe only what is shareable."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from transformers import AutoModelForCausalLM

from ft.engine.data.formats import Completion
from ft.engine.model.towers import auto_class
from ft.engine.store.run import StoredRun
from ft.engine.train.history import corpus_of
from ft.errors import UserError
from ft.recipes.shareable import shareable_values, without_folders
from ft.tools.evaluate.shown import caveats, decoding, figure_rows
from ft.tools.llama_cpp import PROJECTOR_PREFIX
from ft.tools.trained import Trained

_NO_HELP = "**The run did not help:** in its own evaluations, the model was no better than before training."

_TAKING_A_SCHEMA = """\
It was trained to answer in JSON that follows {file}. A runtime enforces that only if it is given the schema. \
With SCHEMA for that file's content, add to each request:

| runtime | request | field |
| --- | --- | --- |
| llama.cpp, vLLM | `/v1/chat/completions` | `{response_format}` |
| Ollama | `/api/chat` | `"format": SCHEMA` |"""
_RESPONSE_FORMAT = '"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}'


@dataclass(frozen=True)
class Card:
    name: str
    trained: Trained
    step: int
    is_checkpoint: bool
    facts: dict[str, str]

    def text(self, gguf: str | None, modelfile: str, schema_file: str) -> str:
        run = self.trained.run
        task = self.trained.task
        origin = (run.spec if run else self.trained.spec).weights.name
        header: dict[str, Any] = {} if Path(origin).is_absolute() else {"base_model": origin}
        base = self.trained.base
        hub_task = (base.head.writes_text and base.modality.hub_task) or base.head.hub_task
        header |= {"library_name": "gguf" if gguf else "transformers", "pipeline_tag": hub_task}
        header["tags"] = ["ft", run.recipe.method] if run else ["ft"]
        how = "a LoRA adapter that is merged in" if self.trained.spec.adapter else (run or self.trained).spec.unfrozen
        made = f"tuned by {run.recipe.method.upper()} for {self.step:,} steps" if run else "exported"
        default = ", which is its chat template's default" * task.is_chat
        parts = [
            f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
            f"# {_code(self.name)}",
            f"{_code(without_folders(origin))}, {made} with ft: {how}. The base model's licence applies.",
            "## Use",
            _fenced(*self._usage(gguf, modelfile)),
            *(
                [f"It was trained with this system prompt{default}:", _fenced("text", task.system)]
                if task.system
                else []
            ),
            *[_TAKING_A_SCHEMA.format(file=_code(schema_file), response_format=_RESPONSE_FORMAT)]
            * (task.schema is not None),
            *(self._training(run) if run else []),
            "## Export",
            "\n".join(f"- {name}: {text}" for name, text in self.facts.items()),
        ]
        return "\n\n".join(parts) + "\n"

    def _usage(self, gguf: str | None, modelfile: str) -> tuple[str, str]:
        task = self.trained.task
        if gguf:
            projector = f" --mmproj {shlex.quote(PROJECTOR_PREFIX + gguf)}" * bool(self.trained.spec.media)
            return (
                "sh",
                f"llama-server -m {shlex.quote(gguf)}{projector}\nollama create my-model -f {shlex.quote(modelfile)}",
            )
        question = self.trained.renderer.framed("Your text")
        text = question.prompt if isinstance(question, Completion) else "Your text"
        prompt: Any = [{"role": "user", "content": "Your question"}] if task.is_chat else text
        if parts := self.trained.base.modality.example_parts():
            asked = [{"type": "text", "text": "Your question"}] * (task.question != "")
            prompt = [{"role": "user", "content": parts + asked}]
        if code := self.trained.base.head.usage(self.trained.base.config, prompt):
            return "python", code
        is_causal = auto_class(self.trained.base.config) is AutoModelForCausalLM and not parts
        hub_task, argument = ("text-generation", "") if is_causal else ("image-text-to-text", "text=")
        lines = ["from transformers import pipeline", "", f'model = pipeline("{hub_task}", "FOLDER_OR_REPO")']
        return "python", "\n".join([*lines, f"print(model({argument}{prompt!r}, do_sample=False))"])

    def _training(self, run: StoredRun) -> list[str]:
        recipe = _fenced("yaml", yaml.safe_dump(self._recipe(run), sort_keys=False, allow_unicode=True).strip())
        warning = [_NO_HELP] * (run.has_helped is False and not self.is_checkpoint)
        return ["## Evaluation", *warning, *self._evaluation(run), "## Data", self._data(run), "## Recipe", recipe]

    def _evaluation(self, run: StoredRun) -> list[str]:
        parts = []
        for summary in [] if self.is_checkpoint else run.evaluations().values():
            if any(summary.get(variant) is not None for variant in ("checkpoint", "system", "exported", "against")):
                continue
            if summary.get("schema") in ("given", "off"):
                continue
            rows = [(_code(name).replace("|", "\\|"), base, tuned) for name, base, tuned in figure_rows(summary)]
            table = [("", "base", "tuned"), ("---",) * 3, *rows]
            on_rows = (
                summary["rows"] and f"On {summary['rows']:,} rows of {_code(summary['data'])}, {decoding(summary)}"
            )
            on_rows = on_rows and on_rows + " under the schema" * bool(summary.get("schema"))
            parts.append(f"{on_rows or 'In lm-evaluation-harness'}, before export:")
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in table))
            parts += caveats(summary | {"passes_by": None})  # which would be the user's own names, unquoted
        losses = {line["step"]: line["eval_loss"] for line in run.metrics if "eval_loss" in line}
        if not parts and {0, self.step} <= set(losses):
            scored = "held-out rows" if run.has_held_out_rows else "rows that were not held out, but trained on,"
            return [f"The loss on {scored} went from {losses[0]:.4f} to {losses[self.step]:.4f}."]
        return parts or ["None was made."]

    def _data(self, run: StoredRun) -> str:
        recipe = run.recipe
        lines = [f"- Sources: {', '.join(_code(without_folders(source.path)) for source in recipe.data.train)}"]
        if self.trained.task.has_model_written_rows:
            lines.append("- It has model-written rows, as `ft synth` and `ft predict` make them")
        try:
            corpus = corpus_of(run, self.trained.base, lambda event: None)
        except UserError:  # the data is gone, and the run's own counts remain
            corpus = None
        if corpus and corpus.digest == run.record.get("data"):
            held_out = f", and {len(corpus.eval):,} held out" if corpus.eval and run.has_held_out_rows else ""
            lines.append(f"- Rows: {len(corpus.train):,} of up to {corpus.longest():,} tokens{held_out}")
        steps = [line for line in run.metrics if "loss" in line and line["step"] <= self.step]
        tokens, supervised = (sum(line[name] for line in steps) for name in ("tokens", "supervised_tokens"))
        return "\n".join([*lines, f"- Trained on: {tokens:,} tokens, of which {supervised:,} were supervised"])

    def _recipe(self, run: StoredRun) -> dict[str, Any]:
        values = shareable_values(run.recipe)
        stated = run.recipe.model_dump(include={"model", "data"}, exclude_defaults=True)
        values |= {block: {key: values[block][key] for key in keys} for block, keys in stated.items()}
        return {name: block for name, block in values.items() if name not in ("engine", "report_to") and block != {}}


def _backticks(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    text = " ".join(text.splitlines())
    ticks, gap = _backticks(text, 1), " " * ("`" in text)
    return f"{ticks}{gap}{text}{gap}{ticks}"


def _fenced(language: str, text: str) -> str:
    fence = _backticks(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"
