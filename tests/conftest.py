import gc
import inspect
import logging
import os
import re
import signal

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # so that no test reaches out by accident
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports every trainer that is built
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # page faults would take most of the time of the memory tests

import pytest
import torch
from hypothesis import settings

from support.hub import serving
from support.models import tiny_model
from support.text import tokenizer
from truestep.scoring import kernel_check
from truestep.scoring.compiling import Kernel
from truestep.tracking.console import show_messages

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore it


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    for item in items:
        for marker in item.iter_markers("slow_unless"):
            [is_kept] = marker.args
            if not is_kept(*(item.callspec.params[it] for it in inspect.signature(is_kept).parameters)):
                item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would go over all that the imports made


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def said(caplog):
    """What truestep has told the user so far."""
    show_messages()
    logger = logging.getLogger("truestep")
    logger.addHandler(caplog.handler)
    yield lambda: "\n".join(record.getMessage() for record in caplog.records if record.name.startswith("truestep"))
    logger.removeHandler(caplog.handler)


@pytest.fixture
def nothing_falls_back(said, caplog, monkeypatch):
    """Fails the test if a GPU's kernel gives way to a slower one."""
    monkeypatch.setattr(Kernel, "has_failed", False)
    monkeypatch.setattr(kernel_check, "_verdicts", {})
    yield
    messages = [record.getMessage() for record in caplog.get_records("call")]
    assert [it for it in messages if re.search("fails its check|uncompiled|without fused layers", it)] == []
    assert all(kernel_check._verdicts.values())


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-llama")
    tiny_model("llama").save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def hub(monkeypatch):
    with serving(monkeypatch) as served:
        yield served
