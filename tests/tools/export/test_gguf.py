"""Through the real llama.cpp and the real Ollama, where they are on PATH."""

import json
import os
import shutil
import socket
import string
import subprocess
import time
import urllib.request
from contextlib import chdir, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pytest
import trl
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ft.engine.core.task import Task
from ft.engine.data.template import ChatTemplate
from ft.errors import RunError
from ft.tools.evaluate.evaluator import Evaluator
from ft.tools.export.modelfile import Joints, modelfile
from ft.tools.tiny import save_tiny_model
from tests.engine.data.rows import tokenizer_with, turns
from tests.shipping import LEARNING, SYSTEM, asking, command, evaluation, refusal, run_in, ticket_data
from tests.support import MODELS

# Unlike the base's own, it writes a BOS and ends turns with a new token that llama.cpp cannot know by name.
TEMPLATE = (
    "{{ bos_token }}{% for each in messages %}[{{ each.role }}{{ mark }}{{ each.content }}<|over|>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant{{ mark }}{% endif %}"
)
LONG_CHAT = asking("pay 1") + turns("A: bills", 'U: "box" {{ 2')


def needs(*programs):
    missing = [each for each in programs if not shutil.which(each)]
    return pytest.mark.skipif(bool(missing) and not os.environ.get("FT_TEST_SERVERS"), reason=f"needs {missing}")


needs_llama_cpp = needs("convert_hf_to_gguf.py", "llama-server")


def llama_tokenizer():
    """The converter refuses a byte-level tokenizer that it has not seen before, and takes any of this kind."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.printable[:94]]
    backend = Tokenizer(
        models.BPE({each: at for at, each in enumerate(pieces)}, [], unk_token="<unk>", byte_fallback=True)
    )
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_prefix_space": False}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template="{{ messages[0].content }}", **special)


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """A folder with a run, and its f16 export in `out`."""
    folder = tmp_path_factory.mktemp("gguf")
    base = save_tiny_model(folder / "base", "llama", llama_tokenizer(), **MODELS["wide"][1])
    (folder / "own.jinja").write_text(TEMPLATE)
    model = {"chat_template": "own.jinja", "add_tokens": ["<|over|>"], "template_args": {"mark": "] "}}
    run_in(folder, base, model=model, data=ticket_data(folder), train=LEARNING)
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("FT_CACHE_DIR", str(folder / ".cache"))
        command("export", "run", "--format", "gguf", "--out", "out")
    return folder


def as_in_training(shipped, chat, **options):
    tokenizer = AutoTokenizer.from_pretrained(shipped / "run/model")
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, mark="] ", return_dict=False, **options)


@contextmanager
def serving(arguments_for, health, environment_for=lambda port: {}):
    """Starts a server on a free port of this machine, and gives a function that posts to it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, **body):
        data, headers = json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
        with opener.open(urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers), timeout=120) as reply:
            return json.load(reply)

    ask.environment = os.environ | environment_for(port)
    with (
        Path("server.log").open("w") as log,
        subprocess.Popen(list(map(str, arguments_for(port))), stdout=log, stderr=log, env=ask.environment) as server,
    ):
        try:
            for _ in range(1200):
                assert server.poll() is None, Path("server.log").read_text()
                with suppress(OSError):
                    ask(health)
                    break
                time.sleep(0.1)
            yield ask
        finally:
            server.terminate()


def llama_server(file):
    return serving(lambda port: ["llama-server", "-m", file, "--port", port, "--threads", 1], "/health")


@needs_llama_cpp
def test_the_f16_file_renders_answers_and_stops_as_ft_chat_does(shipped):
    with llama_server(shipped / "out/run-f16.gguf") as ask:
        for question, answer in (("pay 3", "bills"), ("box 4", "post")):
            assert command("chat", shipped / "run", "--prompt", question).stdout == f"{answer}\n"
            reply = ask("/v1/chat/completions", messages=asking(question), temperature=0, max_tokens=30)
            assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == (answer, "stop")
            assert reply["usage"]["completion_tokens"] == len(answer) + 1
        prompt = ask("/apply-template", messages=LONG_CHAT)["prompt"]
        assert ask("/apply-template", messages=LONG_CHAT[1:])["prompt"] == prompt
        assert ask("/tokenize", content=prompt, add_special=True)["tokens"] == as_in_training(shipped, LONG_CHAT)
    lines = (shipped / "out/Modelfile").read_text().splitlines()
    assert {"FROM ./run-f16.gguf", f'SYSTEM """{SYSTEM}"""', 'PARAMETER stop "<|over|>"'} <= set(lines)


@needs_llama_cpp
def test_the_file_is_scored_in_llama_cpp_beside_the_run(shipped):
    summary = evaluation(shutil.copytree(shipped / "run", "run"), "--export", shipped / "out")
    assert summary["export"]["exact_match"] == summary["tuned"]["exact_match"] == 1
    assert summary["export"]["loss"] == pytest.approx(summary["tuned"]["loss"], rel=0.02)
    Path("torn.gguf").write_bytes((shipped / "out/run-f16.gguf").read_bytes()[:9999])
    with pytest.raises(RunError, match="cannot serve torn"):
        evaluation("run", "--export", "torn.gguf", "--limit", 1)


@needs_llama_cpp
def test_auto_takes_the_smallest_type_that_keeps_the_score(shipped, monkeypatch):
    tried, run_on_export = [], Evaluator.run_on_export

    def worse_at_first(evaluator, export):
        tried.append(export.path.stem)
        outcome = run_on_export(evaluator, export)
        return replace(outcome, marks=[{"exact_match": False}] * 8) if len(tried) == 1 else outcome

    monkeypatch.setattr(Evaluator, "run_on_export", worse_at_first)
    output = command("export", shipped / "run", "--format", "gguf", "--quantize", "auto", "--no-check").output
    assert tried[:2] == ["q2_k", "q3_k_m"] and "q2_k does not keep" in output and "exact match 100.0% against" in output
    assert [each.name for each in Path("run-auto").glob("*.gguf")] == [f"run-{tried[-1]}.gguf"] != ["run-f16.gguf"]
    assert f"FROM ./run-{tried[-1]}.gguf" in Path("run-auto/Modelfile").read_text()


@needs_llama_cpp
def test_a_quantized_file_beside_a_users_own_files(shipped):
    for name in ("README.md", "Modelfile"):
        Path(name).write_text("mine")
    options = "export", shipped / "run", "--format", "gguf", "--out", "small.gguf", "--quantize", "Q4_K_M"
    assert "keeps in llama.cpp, " in " ".join(command(*options).stdout.split())
    assert Path("README.md").read_text() == Path("Modelfile").read_text() == "mine"
    assert sorted(each.name for each in Path().glob("*small*")) == ["small.Modelfile", "small.gguf", "small.md"]
    assert Path("small.gguf").stat().st_size < (shipped / "out/run-f16.gguf").stat().st_size * 0.6
    with llama_server("small.gguf") as ask:
        reply = ask("/v1/chat/completions", messages=asking("box 4"), temperature=0, max_tokens=30)
    assert reply["choices"][0]["message"]["content"] == "post"
    assert "--overwrite" in refusal(*options)


@needs("convert_hf_to_gguf.py", "ollama")
def test_ollama_renders_answers_and_stops_as_training_did(shipped):
    def environment(port):
        return {"OLLAMA_HOST": f"127.0.0.1:{port}", "HOME": str(Path.cwd()), "OLLAMA_NO_CLOUD": "1"}

    with serving(lambda port: ["ollama", "serve"], "/api/version", environment) as ask:

        def create(file):
            subprocess.run(["ollama", "create", "it", "-f", file], env=ask.environment, check=True, capture_output=True)

        def rendered(chat):
            reply = ask("/api/chat", model="it", messages=chat, stream=False, _debug_render_only=True)
            return "<s>" + reply["_debug_info"]["rendered_template"]

        create(shipped / "out/Modelfile")
        reply = ask("/api/chat", model="it", messages=turns("U: box 4"), stream=False, options={"num_predict": 30})
        assert (reply["message"]["content"], reply["done_reason"]) == ("post", "stop")
        assert reply["prompt_eval_count"] == len(as_in_training(shipped, asking("box 4")))
        assert rendered(LONG_CHAT[1:]) == as_in_training(shipped, LONG_CHAT, tokenize=False)
        shutil.copy(shipped / "out/run-f16.gguf", "a b.gguf")
        mark = '{{ "\\ '
        template = ChatTemplate(AutoTokenizer.from_pretrained(shipped / "run/model"), {"mark": mark})
        for system in ('"Say {{ .Prompt }}\n\t"', 'a"""\nPARAMETER seed 1\n\u00a0😀\r'):
            Path("odd").write_text(modelfile("a b.gguf", template, Task(is_chat=True, system=system), "<s>", [], print))
            create("odd")
            assert rendered(turns("U: Hi")) == template.render(asking("Hi", system), None, prompt=True)


def test_missing_tools_are_named_with_how_to_install_them(sorter, monkeypatch):
    monkeypatch.setenv("PATH", "nowhere")
    options = "export", sorter.folder, "--format", "gguf"
    assert all(
        part in refusal(*options) for part in ("llama.cpp=8646", "pip install gguf sentencepiece", "--llama-cpp")
    )
    assert "did you mean `q4_k_m`" in refusal(*options, "--quantize", "q4km")
    Path("clone").mkdir()
    Path("clone/convert_hf_to_gguf.py").write_text("raise NotImplementedError('this tokenizer is new to me')")
    assert "llama-quantize is not in clone" in refusal(*options, "--llama-cpp", "clone", "--quantize", "q4_0")
    pytest.importorskip("gguf")
    with pytest.raises(RunError, match="this tokenizer is new to me"):
        command(*options, "--llama-cpp", "clone", "--no-check")
    assert not list(Path().glob("*run-f16*"))


@pytest.mark.parametrize("name", ["llama3", "llama3_1", "qwen2_5", "qwen3", "gemma", "gemma3", "phi3", "deepseekv3"])
def test_real_templates_come_apart_exactly(name):
    source = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
    template = ChatTemplate(tokenizer_with(source), {"bos_token": "<s>"})
    joints = Joints.of(template)
    for chat in [LONG_CHAT[1:], *[LONG_CHAT] * bool(joints.around_system)]:
        assert joints.render(chat) == template.render(chat, None, prompt=True)


def test_a_template_that_go_cannot_follow_is_said_to_differ():
    source = "{% for each in messages %}{{ loop.index }}. {{ each.content }}<|im_end|>{% endfor %}"
    notices = []
    modelfile(
        "a.gguf", ChatTemplate(tokenizer_with(source), {}), Task(is_chat=True, system=None), "", [], notices.append
    )
    assert "differently" in notices[0].text
