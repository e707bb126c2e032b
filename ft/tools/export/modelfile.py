"""An Ollama Modelfile. Ollama's templates are Go's, so the chat template is taken apart by rendering made-up turns."""

import re
from dataclasses import dataclass

from ft.engine.core.events import Notice, Report
from ft.engine.core.task import Task
from ft.engine.data.messages import Message
from ft.engine.data.read.record import BadRow
from ft.engine.data.template import ChatTemplate

HEADING = "# Written by ft export. To use it: ollama create NAME -f THIS_FILE"
_MARK = re.compile(r"FTTURN\d+X")
_USE_LLAMA_CPP = "llama.cpp reads the GGUF's own template, which is exact."


@dataclass(frozen=True)
class Joints:
    """The text that a template writes between the turns. `around_system` is None if it has no place for one."""

    around_system: tuple[str, str] | None
    without_system: str
    after_question: str
    after_answer: str
    before_reply: str

    @classmethod
    def of(cls, template: ChatTemplate) -> "Joints | None":
        alone, longer, with_system = (_between(template, roles) for roles in ("u", "uau", "su"))
        if not alone:
            return None
        after_question, after_answer = longer[1:3] if longer else (alone[1], "".join(template.closing))
        around_system = (with_system[0], with_system[1]) if with_system else None
        return cls(around_system, alone[0], after_question, after_answer, alone[1])

    def render(self, messages: list[Message]) -> str:
        """What the Go template gives."""
        text = self.without_system
        for index, message in enumerate(messages, start=1):
            if message["role"] == "system":
                text = message["content"].join(self.around_system or ("", ""))
            elif message["role"] == "user":
                text += message["content"] + (self.before_reply if index == len(messages) else self.after_question)
            else:
                text += message["content"] + self.after_answer
        return text

    def is_exact(self, template: ChatTemplate) -> bool:
        chats = [_turns(roles) for roles in ("uauau", "su", "suauau")[: 3 if self.around_system else 1]]
        try:
            return all(self.render(chat) == template.render(chat, None, prompt=True) for chat in chats)
        except BadRow:
            return False


def modelfile(
    gguf: str,
    template: ChatTemplate | None,
    task: Task,
    opening: str,
    stops: list[str],
    report: Report,
    projector: str | None = None,
) -> str:
    """`opening` is the BOS that Ollama adds by itself."""
    system = task.system or ""
    # A Modelfile has no escapes, so a system prompt that it cannot hold becomes the template's default.
    hidden = "" if _is_quotable(system) else system
    lines = [HEADING, *map(from_line, filter(None, [gguf, projector]))]
    if not (template and task.is_chat):
        start = _system_or("", "\n\n", _literal(f"{hidden}\n\n" if hidden else ""))
        lines.append('TEMPLATE """' + start + '{{ .Prompt }}"""')
    elif joints := Joints.of(template):
        lines.append(f'TEMPLATE """{_go_template(joints, opening, hidden)}"""')
        if not joints.is_exact(template):
            report(Notice(f"Under Ollama, chats of several turns are laid out a little differently. {_USE_LLAMA_CPP}"))
    else:
        report(Notice(f"This chat template cannot be put into a Modelfile, so Ollama will guess. {_USE_LLAMA_CPP}"))
    if any(line.startswith("TEMPLATE") for line in lines):
        lines += [
            "# Without a parser, Ollama 0.30 takes the GGUF's template and turns thinking on.",
            "PARSER passthrough",
        ]
    if task.uses_tools:
        report(Notice(f"The Modelfile's template has no place for tools. {_USE_LLAMA_CPP}"))
    if system and not hidden:
        lines.append(f'SYSTEM """{system}"""')
    for stop in filter(_is_quotable, dict.fromkeys(filter(None, stops))):
        lines.append(f'PARAMETER stop """{stop}"""' if set(stop) & set('"\n') else f'PARAMETER stop "{stop}"')
    lines += ["# Greedy, as in `ft eval` and `ft chat`.", "PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    return "\n".join(lines) + "\n"


def from_line(gguf: str) -> str:
    return f"FROM ./{gguf}"


def _go_template(joints: Joints, opening: str, default_system: str) -> str:
    start = _literal(joints.without_system.removeprefix(opening))
    if joints.around_system:
        before, after = joints.around_system[0].removeprefix(opening), joints.around_system[1]
        otherwise = _literal(before + default_system + after) if default_system else start
        start = _system_or(before, after, otherwise)
    after_question = _literal(joints.after_question)
    if joints.before_reply != joints.after_question:
        is_last = "{{ if eq (len (slice $.Messages $i)) 1 }}"
        after_question = is_last + _literal(joints.before_reply) + "{{ else }}" + after_question + "{{ end }}"
    return (
        start
        + '{{ range $i, $turn := .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
        + after_question
        + '{{ else if eq .Role "assistant" }}{{ .Content }}'
        + _literal(joints.after_answer)
        + "{{ end }}{{ end }}"
    )


def _system_or(before: str, after: str, otherwise: str) -> str:
    system = _literal(before) + "{{ .System }}" + _literal(after)
    return "{{ if .System }}" + system + "{{ else }}" + otherwise + "{{ end }}"


def _is_quotable(text: str) -> bool:
    """Ollama's parser drops other characters."""
    return '"""' not in text and all(each.isprintable() or each in "\n\t" for each in text)


def _literal(text: str) -> str:
    """Text for a Go template, as it is if that is safe, and else as a string constant."""
    if _is_quotable(text) and "{{" not in text and not text.endswith("{"):
        return text
    escaped = (each if each.isprintable() and each not in '"\\' else f"\\U{ord(each):08x}" for each in text)
    return '{{ "' + "".join(escaped) + '" }}'


def _turns(roles: str) -> list[Message]:
    names = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": names[role], "content": f"FTTURN{index}X"} for index, role in enumerate(roles)]


def _between(template: ChatTemplate, roles: str) -> list[str] | None:
    """The text before, between and after the turns, if each is written once and in order."""
    turns = _turns(roles)
    try:
        text = template.render(turns, None, prompt=True)
    except BadRow:
        return None
    return _MARK.split(text) if _MARK.findall(text) == [each["content"] for each in turns] else None
