"""What a run trained on reaches the runs that stand on it, and its exports."""

from pathlib import Path

from ft.engine.store.run import StoredRun
from ft.tools.trained import Trained
from tests.shipping import command
from tests.support import Run, job_for, write_jsonl


def tickets(count):
    return write_jsonl("rows.jsonl", [{"prompt": f"Ticket {number}?", "completion": "a"} for number in range(count)])


def test_a_run_its_checkpoint_and_its_export_pass_on_what_was_trained(tiny):
    first = {"data": {"train": tickets(30), "eval": 0.2}, "train": {"max_steps": 1, "seed": 1}}
    run = Run(tiny(), **first)
    assert run.record["eval"] == {"rows": 6, "trained_rows": 0, "is_held_out": True}
    held_out = job_for(tiny(), **first).corpus.eval.numbers.tolist()
    command("export", "run", "--out", "merged")
    data = {"train": tickets(60), "eval": 0.2}
    starts = [(run.folder, {}), (Path("merged").absolute(), {})]
    starts += [(tiny(), {"start_from": run.folder / "checkpoints" / "step-000001"})]
    for model, lora in starts:
        corpus = job_for(model, lora=lora, data=data, output="next").corpus
        assert [number for number in corpus.eval.numbers.tolist() if number < 30] == held_out
        assert len(corpus.prompts.trained) == 48

    def trained(model):
        return Trained.open(model, lambda event: None).prompts.trained.tolist()

    stored = trained(StoredRun.open(run.folder))
    assert trained(str(Path("merged").absolute())) == stored
    (run.folder / "prompts.npz").write_bytes(b"PK")
    assert trained(StoredRun.open(run.folder)) == stored  # from the rows that its file had then
