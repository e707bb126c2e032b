"""From a CSV with pictures to a served and an exported model. The answer can be told only from the picture."""

import base64
import csv
import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

import ft
from ft.engine.data.pictures import picture
from ft.engine.data.pictures.picture import data_url, decode
from ft.recipes.load import load_recipe
from ft.tools.bench import peer
from ft.tools.bench.benchmark import _Benchmark
from ft.tools.init.models import SMALL_VISION_MODEL, fitting_model
from tests.machines import LAPTOP, card
from tests.pictures import Plain, broken_pictures, draw, picture_rows, save_vision_model, write_pictures
from tests.shipping import command, evaluation, refusal, run_in, write_csv
from tests.support import Run, recipe_for, write_jsonl
from tests.tools.test_bench import told

COLOURS = ("red", "blue")


def colour_table(folder):
    rows = [(f"{colour}{size}.png", colour) for size in range(30, 40) for colour in COLOURS]
    for name, colour in rows:
        Image.new("RGB", (int(name[-6:-4]), 32), colour).save(folder / name)
    return write_csv(folder / "colours.csv", ("photo", "colour"), rows)


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seer")
    data = {"train": colour_table(folder), "columns": {"images": "photo", "completion": "colour"}, "eval": 0.2}
    train = {"vision": "projector", "max_steps": 50, "learning_rate": 0.01}
    base, lora = save_vision_model("qwen3_5", folder / "base"), {"modules_to_save": ["lm_head"]}
    return run_in(folder, base, data=data, train=train, lora=lora, model={"max_image_pixels": 1024})


def test_eval_and_report(seer):
    figures = evaluation(seer.folder)
    assert (figures["tuned"]["exact_match"], figures["base"]["exact_match"]) == (1, 0)
    assert figures["tuned"]["loss"] == pytest.approx(seer.evaluations[-1]["eval_loss"], rel=1e-3)
    command("report", seer.folder, "--out", "report.html")
    assert Path("report.html").read_text().count('<img src="data:image/jpeg;base64,') == 4


def test_chat(seer):
    red, blue = (seer.folder.parent / f"{colour}30.png" for colour in COLOURS)
    assert command("chat", seer.folder, "--image", red).stdout == "red\n"
    assert "there is no picture at" in refusal("chat", seer.folder, "--image", "gone.png")
    answers = command("chat", seer.folder, "--max-new-tokens", 5, typed=f"/image {blue}\n?\n").stdout
    assert answers == command("chat", seer.folder, "--max-new-tokens", 5, "--image", blue, "--prompt", "?").stdout


def test_pictures_from_python(seer, monkeypatch):
    model = ft.load(seer.folder)
    red = Image.new("RGB", (33, 32), "red")
    monkeypatch.chdir(seer.folder.parent)
    assert [model.chat(image=red), model.chat(image="blue30.png")] == ["red", "blue"]
    rows = model.predict([{"photo": red}, {"photo": "blue30.png"}, {"photo": Path("red30.png").read_bytes()}])
    assert [row["prediction"] for row in rows] == ["red", "blue", "red"]


def test_predict_takes_a_table_or_a_folder_and_any_model(seer):
    Path("new").mkdir()
    for colour in COLOURS:
        Image.new("RGB", (33, 31), colour).save(f"new/{colour}.jpg")
    Image.new("RGB", (33, 31), "red").save("café.jpg")
    paths = "new/red.jpg", "gone.png", '"new\\blue.jpg"', "", "cafe\u0301.jpg"
    write_csv("new.csv", ("id", "photo"), list(enumerate(paths)))
    for data, expected in (("new.csv", ["red", "", "blue", "", "red"]), ("new", ["blue", "red"])):
        command("predict", seer.folder, "--data", data, "--out", "out.csv", "--overwrite")
        assert [row["prediction"] for row in csv.DictReader(Path("out.csv").read_text().splitlines())] == expected
    plain, row = Plain(base := seer.folder.parent / "base"), picture_rows()[0]
    write_jsonl("asked.jsonl", [row])
    command("predict", base, "--data", "asked.jsonl", "--out", "out.jsonl", "--choices", "aa,bb")
    chances = {x: plain.log_probs(row, x).sum().exp().item() for x in ("aa", "bb")}
    found = json.loads(Path("out.jsonl").read_text())
    assert found["confidence"] == pytest.approx(chances[found["prediction"]] / sum(chances.values()), abs=0.011)


def test_serve_refuses_each_bad_picture_alone_and_its_engine_decodes_none(seer, monkeypatch):
    from tests.tools.test_serve import openai, serving

    def ask(url):
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        try:
            reply = server.client.chat.completions.create(model="seer", temperature=0, messages=messages)
        except openai.BadRequestError as error:
            return error.body["message"]
        return reply.choices[0].message.content

    cases = {data_url(Image.new("RGB", (size, 32), x), "png"): f"^{x}$" for x in COLOURS for size in range(30, 38)}
    cases |= {f"data:;base64,{base64.b64encode(x).decode()}": "damaged" for x in broken_pictures().values()}
    cases[data_url(Image.new("1", (8900, 8900)), "png")] = "25,000,000 pixels"
    cases["data:image/png;base64,AA"] = "not a picture"
    cases[str(seer.folder.parent / "red30.png")] = "data URL"
    threads = set()
    with serving({"seer": seer}) as server, ThreadPoolExecutor(12) as pool:
        cases[f"http://127.0.0.1:{server.port}/a.png"] = "data URL"
        monkeypatch.setattr(picture, "decode", lambda *x: threads.add(threading.current_thread().name) or decode(*x))
        urls = random.Random(0).sample([*cases] * 2, 2 * len(cases))
        for url, answer in zip(urls, pool.map(ask, urls), strict=True):
            assert re.search(cases[url], answer)
    assert threads and "ft-engine" not in threads


def test_a_merged_export_answers_in_plain_transformers(seer):
    command("export", seer.folder, "--format", "merged", "--out", "merged")
    plain, row = Plain(Path("merged")), {"images": [seer.folder.parent / "blue35.png"], "prompt": ""}
    assert plain.processor.tokenizer.decode(plain.greedy(row, 5)) == "blue<|im_end|>"
    assert evaluation(seer.folder, "--export", "merged")["export"]["exact_match"] == 1


def test_qlora_leaves_the_tower_unquantized_and_exports_what_it_trained():
    pytest.importorskip("bitsandbytes")
    base = save_vision_model("llava")
    Run(base, data={"train": write_pictures()}, model={"quantize": "4bit"}, train={"vision": "projector"})
    command("export", "run", "--format", "merged", "--dtype", "float32", "--out", "merged")
    before, after = (Plain(each).model.state_dict() for each in (base, Path("merged")))
    is_same = {name: before[name].equal(after[name]) for name in before}
    assert all(same for name, same in is_same.items() if "vision_tower" in name)
    assert not any(same for name, same in is_same.items() if "projector" in name)


@pytest.mark.parametrize(
    ("header", "cells", "method", "columns"),
    [
        (("photo", "colour"), ("red",), "sft", {"completion": "colour"}),
        (
            ("scan", "id", "what to ask", "reply"),
            ("7", "Is it {}?", "It is {}."),
            "sft",
            {"prompt": "what to ask", "completion": "reply"},
        ),
        (("image", "chosen", "rejected"), ("Good {}", "Bad {}"), "dpo", {}),
    ],
)
def test_init_recognises_a_column_of_pictures(header, cells, method, columns):
    write_csv("rows.csv", header, [(draw(at), *(cell.format(at) for cell in cells)) for at in range(12)])
    command("init", "rows.csv", "--model", save_vision_model())
    recipe = load_recipe("rows.yaml")
    assert (recipe.method, recipe.data.columns) == (method, {"images": header[0], **columns})
    assert recipe.model.max_image_pixels
    command("check", "rows.yaml")


def test_init_suggests_a_model_that_sees():
    assert fitting_model(LAPTOP, with_pictures=True) == SMALL_VISION_MODEL
    assert fitting_model(card("H100"), with_pictures=True).startswith("Qwen/Qwen3.5")


def test_the_benchmarks_peer_learns_the_same(tmp_path, capsys):
    recipe = load_recipe(
        recipe_for(save_vision_model("gemma3"), data={"train": write_pictures()}, train={"vision": "all"})
    )
    benchmark = _Benchmark(recipe, 3, tmp_path, lambda event: None)
    peer.train(benchmark._peer_task(list(benchmark._candidates(recompute=False))[-1]))
    assert told(capsys)[-1]["loss"] == pytest.approx(ft.run(benchmark.recipe).loss, rel=1e-3)
