import gc
import os
import sys

os.environ["HF_HUB_OFFLINE"] = "1"  # the tests make their own models and data
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from threads, and several processes run at once
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [f"{os.path.dirname(__file__)}/startup", os.getenv("PYTHONPATH")])
)

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from flatgrpo import errors

import tiny

# Hypothesis also draws the literals that it finds in our source, so that any edit there would change a test's cases.
providers._get_local_constants = providers.Constants
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # the libraries' objects need no scanning


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """architecture -> the folder of a tiny random model with its tokenizer"""
    root = tmp_path_factory.mktemp("models")

    def folder(architecture="llama"):
        if not (root / architecture).exists():
            tiny.save_model(architecture, root / architecture)
        return str(root / architecture)

    return folder


@pytest.fixture(autouse=True)
def own_user_modules(tmp_path_factory, monkeypatch):
    """Each test's files import their own neighbours, as in a process of their own."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
        if file.startswith(str(tmp_path_factory.getbasetemp())) and not name.startswith("user_"):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def own_dataset_cache(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets-cache")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets-cache"))


@pytest.fixture(autouse=True)
def nothing_logged_yet():
    errors._logged.clear()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)
