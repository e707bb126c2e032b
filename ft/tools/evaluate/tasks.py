"""`--tasks`: public benchmarks through lm-evaluation-harness, to see what a model has forgotten."""

import logging
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ft.engine.model.model import Model
from ft.errors import RunError, UserError, brief, suggest

_BATCH_ROWS = 8


@dataclass(frozen=True)
class Tasks:
    names: list[str]
    manager: Any
    limit: int | None

    @classmethod
    def find(cls, names: list[str], limit: int | None) -> "Tasks":
        """A name is one of the harness's tasks, or the YAML file of one's own."""
        if not find_spec("lm_eval"):
            fix = 'install ft\'s `tasks` extra: run `pip install ".[tasks]"` in its folder'
            raise UserError("--tasks", "this needs lm-evaluation-harness", fix)
        from lm_eval.tasks import TaskManager

        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        files = [name for name in names if name.endswith(".yaml") and Path(name).is_file()]
        manager = TaskManager(include_defaults=len(files) < len(names))
        if unknown := [name for name in names if name not in files and name not in manager.all_tasks]:
            raise UserError(
                "--tasks", f"the harness has no task `{unknown[0]}`", suggest(unknown[0], manager.all_tasks)[:300]
            )
        return cls(names, manager, limit)

    def __call__(self, model: Model, tokenizer: Any) -> dict[str, tuple[float, float | None]]:
        """Each score with its standard error. The harness runs the plain model, with no chat template."""
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        try:
            with model.autocast():
                wrapped = HFLM(pretrained=model.module, tokenizer=tokenizer, backend="causal", batch_size=_BATCH_ROWS)
                found = simple_evaluate(
                    wrapped, tasks=self.names, limit=self.limit, task_manager=self.manager, log_samples=False
                )
        except Exception as error:  # the harness passes on errors of the network, the Hub and each task's own code
            raise RunError(
                f"lm-evaluation-harness failed ({brief(error)}). Its tasks fetch their data from the Hub."
            ) from None
        scores = {}
        for task, results in found["results"].items():
            for key, value in results.items():
                metric, _, variant = key.partition(",")
                if variant and not metric.endswith("_stderr") and isinstance(value, int | float):
                    spread = results.get(f"{metric}_stderr,{variant}")
                    name = f"tasks/{task}/{metric}" + f"/{variant}" * (variant != "none")
                    scores[name] = float(value), float(spread) if isinstance(spread, int | float) else None
        return scores
