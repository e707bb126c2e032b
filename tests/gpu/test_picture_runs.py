"""Pictures on the stand-in."""

from pathlib import Path
from threading import Event

import torch

from ft.engine.model.vision import cache
from ft.engine.model.vision.cache import FeatureCache
from tests.gpu.stand_in import CardRun, stand_in
from tests.pictures import save_vision_model, write_pictures


def test_a_run_with_pictures_waits_once_a_step_and_keeps_cudnn_out():
    run = CardRun(save_vision_model("gemma3"), data={"train": write_pictures()})
    run.assert_fast(graphs=False)


def test_features_are_written_in_the_background_and_read_back(monkeypatch):
    may_write = Event()
    save = cache.save
    monkeypatch.setattr(cache, "save", lambda tensors: may_write.wait(60) and save(tensors))
    monkeypatch.setattr(cache, "RECENT_FEATURE_BYTES", 0)
    with stand_in() as gpu:
        features = FeatureCache(torch.device("cuda"))
        features.keep_on_disk(1)
        for number in range(3):
            features[number] = {"x": torch.full((4,), number, device="cuda")}
        assert not gpu.activity.waits and not any(write.done() for write in features._stored.values())
        may_write.set()
        assert [(features[number]["x"].is_cuda, features[number]["x"][0].item()) for number in range(3)] == [
            (True, number) for number in range(3)
        ]


def test_features_that_a_full_disk_refuses_are_not_lost_and_no_more_are_written(monkeypatch):
    monkeypatch.setattr(cache, "RECENT_FEATURE_BYTES", 0)
    features = FeatureCache(torch.device("cpu"))
    features.keep_on_disk(1)
    with Path("/dev/full").open("r+b", buffering=0) as features._file:
        features["first"] = {"x": torch.ones(4)}
        assert features["first"]["x"].tolist() == [1] * 4
        features["second"] = {"x": torch.ones(4)}
    assert "second" not in features
