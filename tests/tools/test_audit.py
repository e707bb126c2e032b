import csv
import json
from pathlib import Path

import pytest
import torch

import ft
from ft.tools.audit.probe import left_out_predictions, log_odds_of_wrong, similarities
from tests.shipping import LEARNING, TICKETS, command, refusal, ticket_data, write_csv
from tests.support import Run, method_blocks, write_jsonl

WRONG = (3, 17, 28)


def test_a_row_is_predicted_by_a_fit_to_the_others():
    views, targets = torch.randn(9, 2, 5), torch.randn(9, 3)
    similarity = similarities(views, centred=True)
    fitted = torch.linalg.solve(similarity[1:, 1:] + 0.5 * torch.eye(8), targets[1:])
    torch.testing.assert_close(left_out_predictions(similarity, targets, range(9))[0], similarity[0, 1:] @ fitted)


def test_copies_that_agree_do_not_vouch_for_each_other():
    similarity = similarities(torch.randn(7, 2, 5)[[0, 0, 1, 1, 2, 3, 4, 5, 6]], centred=True)
    targets = torch.randn(8, 3)[[0, 0, 1, 2, 3, 4, 5, 6, 7]]
    predicted = left_out_predictions(similarity, targets, "aabbcdefg")
    fitted = torch.linalg.solve(similarity[2:, 2:] + 0.5 * torch.eye(7), targets[2:])
    torch.testing.assert_close(predicted[:2], similarity[:2, 2:] @ fitted)
    torch.testing.assert_close(predicted[2:], left_out_predictions(similarity, targets, range(9))[2:])


def test_scores_that_know_nothing_raise_no_suspicion():
    generator = torch.Generator().manual_seed(0)
    scores, given = torch.randn(500, 4, generator=generator) / 3, torch.randint(4, (500,), generator=generator)
    assert log_odds_of_wrong(scores, given).sigmoid().max() < 0.2


def test_wrong_labels_come_first_with_every_column_and_the_right_label(tiny):
    data = ticket_data(".", eval=None, train_on="all")
    other = {"bills": "post", "post": "bills"}
    rows = [(text, other[team] if at in WRONG else team, f"00{at}") for at, (text, team) in enumerate(TICKETS)]
    write_csv(data["train"], ("ticket", "team", "id"), rows)
    Run(tiny("wide"), data=data, train=LEARNING | {"max_steps": 5})
    assert "40 training rows" in command("audit", "run", "--out", "audit.csv").stdout
    found = list(csv.DictReader(Path("audit.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert list(found[0]) == ["ticket", "team", "id", "suspicion", "suggested"]
    assert sorted((row["ticket"], row["team"], row["id"]) for row in found) == sorted(rows)
    assert {(x["ticket"], x["suggested"]) for x in found[:3]} == {TICKETS[at] for at in WRONG}
    suspicions = [float(row["suspicion"]) for row in found]
    assert suspicions == sorted(suspicions, reverse=True) and suspicions[2] > 0.5 > suspicions[3]
    assert "--overwrite" in refusal("audit", "run", "--out", "audit.csv")
    assert "--out" in refusal("audit", "run", "--out", data["train"], "--overwrite")


def test_free_answers_of_the_training_split_from_python(moved):
    record = json.loads((moved / "run.json").read_text())
    record["model"]["task"]["choices"] = []
    (moved / "run.json").write_text(json.dumps(record))
    trained = {row["ticket"] for row in ft.audit(moved)}
    assert len(trained) == 32
    wrong = min(trained)
    rows = [(text, "bills" if text == wrong else team) for text, team in TICKETS]
    recipe = moved / "recipe.yaml"
    source = next(word for word in recipe.read_text().split() if word.endswith("tickets.csv"))
    recipe.write_text(recipe.read_text().replace(source, str(write_csv("edited.csv", ("ticket", "team"), rows))))
    first = ft.audit(moved)[0]
    assert (first["ticket"], first["team"], first["suggested"]) == (wrong, "bills", "post")


@pytest.mark.parametrize("method", ["dpo", "reward", "kto"])
def test_swapped_pairs_and_wrong_ratings_come_first(tiny, method):
    rows = []
    for at in range(30):
        kind, rude = f"Yes, gladly: {at}.", f"NO{'!' * (at % 5)} GO AWAY"
        pair = {"chosen": rude, "rejected": kind} if at in WRONG else {"chosen": kind, "rejected": rude}
        rated = {"completion": kind if at % 2 else rude, "label": bool(at % 2) != (at in WRONG)}
        rows.append({"prompt": f"Is it {at}?", "at": at, **(rated if method == "kto" else pair)})
    Run(tiny("wide"), method=method, data={"train": write_jsonl("rows.jsonl", rows)}, train={"max_steps": 3})
    expected = {3: "good", 17: "good", 28: "bad"} if method == "kto" else dict.fromkeys(WRONG, "rejected")
    assert {row["at"]: row["suggested"] for row in ft.audit("run")[:3]} == expected


def test_what_has_no_answers_is_refused(tiny):
    assert "not a run" in refusal("audit", tiny(), "--out", "out.csv")
    Run(tiny(), **method_blocks("grpo"), train={"max_steps": 1})
    assert "only prompts" in refusal("audit", "run", "--out", "out.csv")
    Run(tiny(), data={"train": write_jsonl("text.jsonl", [{"text": "Some words."}] * 4)})
    assert "plain text" in refusal("audit", "run", "--out", "out.csv")
