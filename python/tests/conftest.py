"""Tests that take `device` run on the CPU, and on CUDA too where there is a GPU. `-m cuda` selects those alone."""

import pytest
import torch
from flashweld import _torch

HAS_GPU = torch.cuda.is_available()


def pytest_report_header():
    gpu = torch.cuda.get_device_name() if HAS_GPU else "none, so the tests marked `cuda` are deselected"
    return f"PyTorch {torch.__version__}, GPU: {gpu}"


def pytest_collection_modifyitems(config, items):
    if not HAS_GPU:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("cuda")])
        items[:] = [item for item in items if not item.get_closest_marker("cuda")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def fresh_compiler_cache(tmp_path_factory):
    """PyTorch's cache does not notice when the gradient rule of an op changes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture
def poisoned(monkeypatch):
    """Fills new tensors with NaN, so that an element which no kernel writes is noticed."""
    queue = _torch.queue

    def poison(tensor):
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 0xFF)

    def poisoning_queue(like):
        allocate, *rest = queue(like)
        return lambda *operand: poison(allocate(*operand)), *rest

    monkeypatch.setattr(_torch, "queue", poisoning_queue)
