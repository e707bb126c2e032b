"""Pictures as people have them all give the processor's own tokens and the pixels that a person sees."""

import base64
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ft import UserError
from ft.engine.data.pictures.picture import decode, encoded, measure
from ft.engine.data.read.record import BadRow
from ft.engine.model.vision import without_torchvision
from tests.pictures import (
    FAMILIES,
    Plain,
    broken_pictures,
    draw,
    noise,
    picture_rows,
    save_vision_model,
    write_pictures,
)
from tests.properties import given, st
from tests.shipping import command, write_csv
from tests.support import job_for, write_jsonl

PNG = encoded(noise(1), "png")
BASE64 = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{BASE64}"
TEXT = {"type": "text", "text": "What?"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_vision_model("qwen2_5_vl", tmp_path_factory.mktemp("qwen"))


def read(base, source, model=None, **data):
    """Each sequence's ids as the model gets them, its mask, and the hashes of its pictures."""
    source = write_jsonl("rows.jsonl", source) if isinstance(source, list) else Path(source).absolute()
    job = job_for(base, data={"train": source, **data}, model=model or {})
    table, examples = job.base.media, [x for sides in job.corpus.train for x in sides[0]]
    return [
        (
            table.model_ids(x.tokens).tolist(),
            x.supervised.tolist(),
            [entry.digest for entry, _ in table.found_in(x.tokens)],
        )
        for x in examples
    ]


def chat(*parts, **more):
    return {"messages": [{"role": "user", "content": list(parts)}, {"role": "assistant", "content": "Red."}], **more}


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_tokens_are_the_processors_and_a_pictures_are_never_supervised(kind):
    plain = Plain(base := save_vision_model(kind))
    for row, (ids, mask, _) in zip(picture_rows(), read(base, write_pictures(), train_on="all"), strict=True):
        assert ids[:-1] == plain.inputs(row, row["completion"])["input_ids"][0].tolist()
        assert not np.array(mask)[np.array(ids) == plain.model.config.image_token_id].any()
        assert all(mask[-20:])


def test_every_spelling_gives_the_same_row(base):
    draw(1, name="my pictures/a,1.png")
    name, plain = "my pictures/a,1.png", {"prompt": "What?", "completion": "Red."}
    tagged = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "Red."}]
    gemini = [{"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": BASE64}}, {"text": "What?"}]}]
    cells = (name, f" {name} ", name.replace("/", "\\"), Path(name).absolute().as_uri(), json.dumps([name]), URL)
    rows = [
        *(plain | {"image": cell} for cell in cells),
        plain | {"Images": [{"path": name}]},
        chat({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}, TEXT),
        chat({"type": "input_image", "image_url": name}, TEXT),
        chat({"type": "image", "image": name}, TEXT),
        chat({"type": "image", "text": None, "index": 0}, TEXT, images=[name]),
        chat({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}, TEXT),
        chat({"image": {"format": "png", "source": {"bytes": BASE64}}}, {"text": "What?"}),
        {"conversations": tagged, "images": [name]},
        {"contents": [*gemini, {"role": "model", "parts": [{"text": "Red."}]}]},
    ]
    first, *others = read(base, rows)
    assert others == [first] * (len(rows) - 1)
    assert len(first[2]) == 1
    table = write_csv("my pictures/t.csv", ("photo", "colour"), [("a,1.png", "Red.")])
    assert read(base, table, columns={"images": "photo", "prompt": "What?", "completion": "colour"}) == [first]


def test_parquet_with_an_image_feature_and_a_folder_for_each_class(base):
    from datasets import Dataset
    from datasets import Image as Feature

    rows = {
        "image": [{"bytes": encoded(noise(seed), "png"), "path": "gone.png"} for seed in (1, 2)],
        "label": ["a", "b"],
    }
    Dataset.from_dict(rows).cast_column("image", Feature()).to_parquet("rows.parquet")
    draw(1, name="sorted/a/1.png"), draw(2, name="sorted/b/more/2.PNG")
    assert read(base, "rows.parquet") == read(base, "sorted") == read(base, "rows.parquet")
    several = write_csv("t.csv", ("images", "caption"), [("sorted/a/1.png; sorted/b/more/2.PNG", "Both")])
    assert read(base, several)[0][2] == [digest for *_, (digest,) in read(base, "sorted")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "nowhere.png"}, "there is no picture at .*nowhere.png"),
        ({"image": "https://example.org/a.png"}, r"web address(.|\n)*download"),
        ({"image": "cut.jpg"}, "cut.jpg is damaged or cut off"),
        ({"image": "cut.png"}, "cut.png is damaged or cut off"),
        ({"image": "rows.jsonl"}, "not a picture"),
        ({"image": "huge.png"}, "more than 80,000,000 pixels"),
        ({"image": "film.gif"}, "several pages or frames"),
        ({"image": "strip.png"}, "refuses a picture of 3000 x 2"),
        ({"image": "1.png", "prompt": "<image> or <image>?"}, "2 places for a picture, and the row gives 1"),
        ({"image": "1.png", "prompt": "<|image_pad|>?"}, "the text spells"),
    ],
)
def test_a_bad_picture_is_found_with_its_row(base, row, message):
    for kind, name in (("jpeg", "cut.jpg"), ("png", "cut.png")):
        Path(name).write_bytes((data := encoded(noise(1, (300, 200)), kind))[: len(data) * 3 // 4])
    if row["image"] == "huge.png":
        Image.new("1", (10_000, 9_000)).save("huge.png")
    noise(1).save("film.gif", save_all=True, append_images=[noise(2)])
    draw(1, (3000, 2), "strip.png")
    good = {"image": draw(1), "prompt": "What?", "completion": "Red."}
    with pytest.raises(UserError, match=f"rows.jsonl:2: .*{message}"):
        read(base, [good, good | row])


@pytest.mark.parametrize("name", broken_pictures())
def test_a_picture_that_would_stop_a_run_is_found_before_it(base, name):
    Path(name).write_bytes(broken_pictures()[name])
    rows = write_jsonl("rows.jsonl", [{"images": [name], "prompt": "Q", "completion": "A"}])
    with pytest.raises(UserError, match=f"rows.jsonl:1: {name} is damaged"):
        job_for(base, data={"train": rows})


def test_a_mended_or_replaced_picture_is_read_again(base):
    rows = [{"image": name, "prompt": "What?", "completion": "Red."} for name in (draw(1), "2.png")]
    (first,) = read(base, rows, bad_rows="skip")
    draw(2), draw(3, (64, 64), "1.png")
    assert [len(ids) > len(first[0]) for ids, *_ in read(base, rows, bad_rows="skip")] == [True, False]


def test_a_row_is_never_cut_inside_a_picture(base):
    more = [
        {"role": "user", "content": [{"type": "image", "image": draw(2)}]},
        {"role": "assistant", "content": "Blue."},
    ]
    rows = [{"messages": chat(TEXT)["messages"] + more}]
    ((ids, *_),) = read(base, rows)
    start = ids.index(Plain(base).model.config.image_token_id)
    assert read(base, rows, max_length=start + 2, overflow="truncate")[0][0] == ids[:start]


@pytest.mark.parametrize(
    ("kind", "pixels"), [("idefics3", 32 * 32), ("qwen3_vl", 1024), ("qwen2_5_vl", 1024), ("mistral3", 32 * 32)]
)
def test_the_limit_on_pixels_is_saved_with_the_model(kind, pixels):
    base, row = save_vision_model(kind), {"images": [draw(1, (96, 64))], "prompt": "What?", "completion": "Red."}
    ((whole, *_),), ((limited, *_),) = read(base, [row]), read(base, [row], {"max_image_pixels": pixels})
    assert len(limited) < len(whole)
    job_for(base, data={"train": "rows.jsonl"}, model={"max_image_pixels": pixels}).base.save_preprocessing(base)
    assert Plain(base).inputs(row, "Red.")["input_ids"][0].tolist() == limited[:-1]


def test_check_shows_each_pictures_size_and_tokens(base):
    Path("r.yaml").write_text(f"model: {base}\ndata: {write_pictures()}\n")
    shown = command("check", "r.yaml", "--show", 1).stdout
    assert "1.png: 48 x 32 pixels, 6 tokens" in shown
    assert "<|image_pad|>x6" in shown


@given(st.integers(1, 8), st.sampled_from(["jpeg", "png", "webp", "tiff"]))
def test_a_photo_is_turned_upright(orientation, kind):
    turn = Image.Transpose
    stored_as = {2: turn.FLIP_LEFT_RIGHT, 3: turn.ROTATE_180, 4: turn.FLIP_TOP_BOTTOM, 5: turn.TRANSPOSE}
    stored_as |= {6: turn.ROTATE_90, 7: turn.TRANSVERSE, 8: turn.ROTATE_270}
    upright, exif = noise(1, (96, 64)), Image.Exif()
    exif[0x0112] = orientation
    (upright.transpose(stored_as[orientation]) if orientation > 1 else upright).save(f"a.{kind}", exif=exif)
    assert measure(data := Path(f"a.{kind}").read_bytes(), "a") == (96, 64)
    assert np.abs(np.asarray(decode(data, "a"), int) - np.asarray(upright)).mean() < 8


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "options", "seen"),
    [
        ("RGBA", (0, 0, 0, 0), "png", {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "png", {}, (255, 127, 127)),
        ("LA", (0, 0), "png", {}, (255, 255, 255)),
        ("P", (9, 9, 9), "gif", {"transparency": 0}, (255, 255, 255)),
        ("P", (200, 10, 10), "png", {}, (200, 10, 10)),
        ("CMYK", (0, 255, 255, 0), "jpeg", {}, (255, 0, 0)),
        ("I;16", 0x8080, "png", {}, (128, 128, 128)),
        ("I;16", 0x4040, "tiff", {}, (64, 64, 64)),
        ("F", 0.5, "tiff", {}, (128, 128, 128)),
        ("L", 77, "bmp", {}, (77, 77, 77)),
        ("1", 1, "png", {}, (255, 255, 255)),
    ],
)
def test_colours_come_out_as_a_person_sees_them(mode, colour, kind, options, seen):
    Image.new(mode, (8, 8), colour).save(f"a.{kind}", **options)
    assert decode(Path(f"a.{kind}").read_bytes(), "a").getpixel((4, 4)) == pytest.approx(seen, abs=2)


def test_postscript_is_never_handed_to_another_program():
    with pytest.raises(BadRow, match="not a picture"):
        measure(encoded(noise(1), "eps"), "a.eps")


def test_mistrals_picture_is_a_grid_with_a_mark_after_each_row():
    base = save_vision_model("mistral3")
    ((ids, *_),) = read(base, [{"image": draw(1), "prompt": "What?", "completion": "Red."}])
    assert "user\n[IMG][IMG][IMG][IMG_BREAK][IMG][IMG][IMG][IMG_END]What?" in Plain(base).processor.tokenizer.decode(
        ids
    )


def test_gemma_4s_processor_for_older_libraries_gives_what_its_own_does():
    own = Plain(save_vision_model("gemma4")).processor
    stand_in = without_torchvision.Gemma4(own.image_processor, own.tokenizer)
    given = {"text": ["A<soft> and <soft>?"], "images": [[noise(1), noise(2, (32, 64))]], "max_soft_tokens": 140}
    torch.testing.assert_close(dict(stand_in(**given)), dict(own(**given, return_tensors="pt")), rtol=0, atol=0)


def test_a_prompt_is_known_by_the_content_of_its_pictures(base):
    for name, number in (("a.png", 1), ("copy.png", 1), ("b.png", 2)):
        noise(number).save(name)
    rows = [{"image": name, "prompt": "What?", "completion": name} for name in ("a.png", "copy.png", "b.png")]
    first, copy, other = job_for(base, data={"train": write_jsonl("rows.jsonl", rows)}).corpus.train.column("prompts")
    assert first == copy != other


def test_the_test_folders_of_classes_are_not_trained(base):
    for number, name in enumerate(["cat/train/1.png", "cat/test/2.png", "dog/train/test.png", "dog/val/4.png"]):
        Path("pets", name).parent.mkdir(parents=True, exist_ok=True)
        noise(number).save(Path("pets", name))
    [part] = job_for(base, data={"train": Path("pets").absolute()}).corpus.train.parts
    assert part.inputs[0].dataset == ("cat/train/1.png", "dog/train/test.png")
