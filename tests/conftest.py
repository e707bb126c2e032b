import gc
import importlib
import os
import signal
import site
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ft.engine.core.imports import heavy_imports
from tests.shortcuts import shared_cache, take_shortcuts

# Triton reads this on import. With a GPU, the same tests run its kernels natively.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

# A shell starts a background job with Ctrl-C ignored, and nohup ignores a lost terminal.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_configure(config):
    """Runs are trusted under the user's home, so the tests get one of their own."""
    home = tempfile.TemporaryDirectory(prefix="ft-home-")
    config.add_cleanup(home.cleanup)
    os.environ |= {"HOME": home.name, "USERPROFILE": home.name, "PYTHONUSERBASE": site.getuserbase()}
    os.environ.pop("XDG_STATE_HOME", None)
    os.environ.setdefault("FT_TEST_SHARED_CACHE", str(Path(home.name, "cache")))  # workers get that of their parent


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with heavy_imports():
        return (yield)


def pytest_collection_modifyitems(items):
    # The longest tests start first, so that no worker is left alone with one at the end.
    items.sort(key=lambda item: item.path.name != "test_compile.py")


def pytest_collection_finish():
    take_shortcuts()


def pytest_runtest_logstart():
    # The Trainer collects garbage in every run, which would go through all the imported modules each time.
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder and an empty cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FT_CACHE_DIR", str(tmp_path / ".cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny random model, by the name of its entry in `support.MODELS`."""
    from ft.tools.tiny import save_tiny_model
    from tests.support import MODELS

    root = tmp_path_factory.mktemp("models")

    def folder(name="llama"):
        kind, model_settings = MODELS[name]
        return root / name if (root / name).exists() else save_tiny_model(root / name, kind, **model_settings)

    return folder


@pytest.fixture
def small_tiles(monkeypatch):
    """Where memory is tight, even the tests' rows are several tiles."""
    monkeypatch.setattr("ft.engine.plan.memory._TIGHT_MLP_TOKENS", {"cpu": 64, "cuda": 64})


@pytest.fixture
def twins_for_triton(monkeypatch):
    """For tests of what is around the kernels, which the interpreter would make slow."""
    from ft.kernels import dispatch

    twins = SimpleNamespace(import_module=lambda name: importlib.import_module(name.replace(".triton.", ".")))
    monkeypatch.setattr(dispatch, "importlib", twins)
    dispatch.pick.cache_clear()
    yield
    dispatch.pick.cache_clear()


@pytest.fixture(scope="session")
def c_builds():
    from ft.kernels.c.library import build, compiler, library

    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    flags = ["-march=haswell" if has_avx512 else "-DLANES=16"]
    return {"own": library(), "other": build(compiler(), flags, shared_cache("kernels"))}


@pytest.fixture(params=["own", "other"])
def c_layout(request, c_builds, monkeypatch):
    """The C kernels with this chip's width of vectors, and with that of the other of AVX2 and AVX-512."""
    monkeypatch.setattr("ft.kernels.c.library.library", lambda: c_builds[request.param])
