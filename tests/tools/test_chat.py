import io
import shutil
import signal
import sys
from pathlib import Path

from ft.cli.chat import chat
from ft.engine.store.run import StoredRun
from ft.tools.chat import Conversation
from ft.tools.options import AnswerOptions
from ft.tools.runner import Runner
from ft.tools.stream import ResponseStream
from ft.tools.trained import Trained
from tests.engine.data.rows import turns
from tests.shipping import asking, command, load_plainly, plain_answer, refusal, ticket_data
from tests.support import TOKENIZER, Run, write_chats


def answer(run, prompt, *options):
    return command("chat", run, "--prompt", prompt, "--max-new-tokens", 12, *options).stdout_bytes.decode()


def test_one_prompt_prints_the_greedy_answer_and_nothing_else(sorter, tiny):
    assert answer(sorter.folder, "box 7") == "post\n"
    for system, options in (("Sort it.", []), ("Other.", ["--system", "Other."]), (None, ["--system", ""])):
        expected = plain_answer(tiny("wide"), asking("box 7", system), 12).strip()
        assert answer(sorter.model, "box 7", "--base", *options) == expected + "\n"


def test_the_conversation_is_kept_across_a_switch_of_models(sorter, tiny):
    typed = "pay 1\n\n/base\nbox 2\n/tuned\n/clear\nbox 3\n/base\n/again\n/what\n/exit\nnever asked\n"
    result = command("chat", sorter.folder, "--max-new-tokens", 8, typed=typed)
    chats = asking("pay 1") + turns("A: bills", "U: box 2"), asking("box 3")
    second, fourth = (plain_answer(tiny("wide"), each, 8).strip() for each in chats)
    assert result.stdout_bytes.decode() == f"bills\n{second}\npost\n{fourth}\n"
    assert result.stderr.count("/clear") == 2


def test_the_answer_streams_and_old_turns_give_way(sorter):
    events, pieces = [], []
    conversation = Conversation(
        Runner(Trained.open(StoredRun.open(sorter.folder), events.append)), AnswerOptions(max_new_tokens=8)
    )
    assert conversation.ask("pay 1", pieces.append) == "bills"
    assert pieces == list("bills")
    conversation.ask("x" * 460, pieces.append)
    assert len(conversation.turns) == 2
    assert "outgrown" in events[-1].text
    assert "context is 512" in refusal("chat", sorter.folder, "--prompt", "x" * 600)


def test_on_a_terminal_ctrl_c_drops_the_answer_and_the_conversation_goes_on(sorter, monkeypatch, capsys):
    def interrupted_at_b(stream, handle, update=ResponseStream.update):
        update(stream, handle)
        if stream.response.text == "bi":
            signal.raise_signal(signal.SIGINT)

    typed = io.StringIO("pay 1\nbox 2\n")
    typed.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", typed)
    monkeypatch.setattr(ResponseStream, "update", interrupted_at_b)
    usual = signal.getsignal(signal.SIGINT)
    chat(sorter.folder)
    assert capsys.readouterr().out == "b\npost\n"
    assert signal.getsignal(signal.SIGINT) is usual


def test_a_system_prompt_that_all_rows_share_is_used(tiny):
    chats = [turns("S: Be odd.", f"U: {index}", "A: yes") for index in range(4)]
    run = Run(tiny(), data={"train": write_chats("own.jsonl", chats)})
    write_chats("own.jsonl", [turns("S: Be even.", "U: 1", "A: no")])
    assert answer("run", "Hi") == plain_answer(run.model, asking("Hi", "Be odd."), 12).strip() + "\n"
    command("export", "run", "--out", "out", "--no-check")
    assert plain_answer("out", asking("Hi", None), 12) == plain_answer(run.model, asking("Hi", "Be odd."), 12)


def test_a_run_without_chats_continues_the_text_and_the_models_own_penalties_do_not_apply(tiny):
    base = Path(shutil.copytree(tiny(), "base"))
    (base / "generation_config.json").write_text('{"do_sample": true, "repetition_penalty": 5.0, "eos_token_id": 257}')
    run = Run(base.absolute(), data=ticket_data(".", chat=False), train={"max_steps": 1})
    inputs = TOKENIZER("Sort it.\n\nbox", return_tensors="pt")
    tokens = load_plainly(run.model).generate(**inputs, max_new_tokens=12, do_sample=False, repetition_penalty=1.0)
    assert answer("run", "box") == TOKENIZER.decode(tokens[0, inputs["input_ids"].shape[1] :]).strip() + "\n"
