import math
import os

import pytest
import torch

from places import HAS_GPU, NUMPY_LIKE, TORCH


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU and a CUDA build"))


@pytest.fixture(autouse=True)
def seeded():
    torch.default_generator.manual_seed(0)


@pytest.fixture
def seeds(request):
    """Gives the seeds of a random test. Only what the last one printed is kept, so a failure shows its own."""

    def each(usual_count):
        chosen, effort = os.environ.get("EAVES_TEST_SEED"), float(os.environ.get("EAVES_TEST_EFFORT", 1))
        for seed in [int(chosen)] if chosen else range(math.ceil(usual_count * effort)):
            if request.config.getoption("capture") != "no":
                request.getfixturevalue("capsys").readouterr()
            print(f"EAVES_TEST_SEED={seed}", flush=True)
            yield seed

    return each


@pytest.fixture(params=TORCH + NUMPY_LIKE, ids=str)
def place(request):
    return request.param


@pytest.fixture(params=TORCH, ids=str)
def torch_place(request):
    return request.param


@pytest.fixture(params=NUMPY_LIKE, ids=str)
def numpy_place(request):
    return request.param


@pytest.fixture(scope="session")
def checkpoint():
    """The folder of a real Llama-family model: EAVES_TEST_MODEL, or else SmolLM2 from the hub."""
    from huggingface_hub import snapshot_download

    return os.environ.get("EAVES_TEST_MODEL") or snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
