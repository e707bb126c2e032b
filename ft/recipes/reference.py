"""Writes docs/recipe.md from the schema: `make docs`."""

from pydantic import BaseModel

from ft.recipes import rules, schema
from ft.recipes.shape import Key, dotted, expected_at

_INTRODUCTION = """\
# Recipe reference

<!-- Generated from the schema by `make docs`. -->

```yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: tickets.csv
```

That is a whole recipe. `train:` says what is learned, and `engine:` only how fast. `auto` chooses, and the plan says
what and why. An explicit value that cannot work here is an error.

Paths are relative to the recipe file. Overrides are dotted, and their paths are relative to the working folder:
`ft run recipe.yaml train.max_steps=20 lora.targets=[q_proj,v_proj] data.train.0.weight=2`.
"""
_BLOCKS: tuple[tuple[str, Key, type[BaseModel]], ...] = (
    ("Top level", (), schema.Recipe),
    ("`model`", ("model",), schema.Model),
    ("`data`", ("data",), schema.Data),
    ("Sources", ("data", "train", 0), schema.Source),
    ("`lora`", ("lora",), schema.Lora),
    ("`train`", ("train",), schema.Train),
    ("`engine`", ("engine",), schema.Engine),
    ("`dpo`", ("dpo",), schema.Dpo),
    ("`kto`", ("kto",), schema.Kto),
    ("`grpo`", ("grpo",), schema.Grpo),
    ("Rewards", ("grpo", "rewards", 0), schema.Reward),
    ("`trl`", ("trl",), schema.Trl),
)


def reference() -> str:
    lines = [_INTRODUCTION]
    for title, key, block in _BLOCKS:
        lines += [
            f"## {title}",
            "",
            f"{block.__doc__}",
            "",
            "| key | values | default | meaning |",
            "| --- | --- | --- | --- |",
        ]
        for name, field in block.model_fields.items():
            if field.description:
                default = (
                    "required" if field.is_required() else f"`{rules.spelled(field.default).replace('None', 'null')}`"
                )
                meaning = field.description + _limit((*key, name))
                lines.append(f"| `{name}` | {expected_at((*key, name))} | {default} | {meaning} |")
        lines.append("")
    reserved = ", ".join(f"`{dotted(key)}`" for key in rules.UNBUILT_KEYS)
    return "\n".join(
        [*lines, "## Reserved keys", "", f"These are not built yet, and a recipe that sets one is refused: {reserved}."]
    )


def _limit(key: Key) -> str:
    built = rules.BUILT_VALUES.get(key)
    return f" Built so far: {', '.join(f'`{rules.spelled(value)}`' for value in built)}." if built else ""


if __name__ == "__main__":
    print(reference())
