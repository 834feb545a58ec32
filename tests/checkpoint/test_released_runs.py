"""Whole run folders and caches that the release at commit 724840f wrote still open, through the public API alone.

Each run was killed after step 5 of 9, and has a checkpoint of step 4. The fixtures are never rewritten.
"""

import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import truestep

RELEASED = Path(__file__).parent / "release-724840f"
_WRITER = runpy.run_path(str(RELEASED / "write.py"))
KINDS, trainer = _WRITER["KINDS"], _WRITER["trainer"]
# Accuracies are left out, since rounding may tip them.
COMPARED = ["loss", "train_loss", "grad_norm", "learning_rate", "epoch", "num_tokens", "rewards/chosen"]


@pytest.fixture(autouse=True)
def _as_the_release_left_it(_in_scratch_folder, monkeypatch):
    # Without the checkout's file times, since cached tokens are removed after 30 days.
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True, copy_function=shutil.copyfile)
    shutil.copytree(_WRITER["BASE"], "base")
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").resolve()))


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def record_of(folder):
    return json.loads(Path(folder, "run.json").read_text())


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_is_the_unbroken_run(run, kind):
    found, expected = rows_of(Path(run.args.output_dir, "metrics.jsonl")), rows_of(f"expected/{kind}.jsonl")
    assert [row["step"] for row in found] == [*range(1, 10), 9]  # the last row is the summary
    for row, unbroken in zip(found, expected, strict=True):
        names = [name for name in COMPARED if name in unbroken]
        assert {it: row[it] for it in names} == pytest.approx({it: unbroken[it] for it in names}, rel=1e-4, abs=1e-5)
    torch.testing.assert_close(run.model.state_dict(), load_file(f"expected/{kind}.safetensors"), rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_resumes_as_the_unbroken_run_and_continues_its_record(kind):
    (run := trainer(kind)).train(resume_from_checkpoint=True)
    assert_is_the_unbroken_run(run, kind)

    killed = rows_of(RELEASED / kind / "metrics.jsonl")
    assert [row["step"] for row in killed] == [1, 2, 3, 4, 5]
    assert rows_of(f"{kind}/metrics.jsonl")[:4] == killed[:4]
    run_id = record_of(RELEASED / kind)["run_id"]
    assert record_of(kind)["run_id"] == run_id
    assert json.loads(Path(kind, "checkpoint-8", "manifest.json").read_text())["run_id"] == run_id
    assert files_in(f"{kind}/checkpoint-4") == files_in(RELEASED / kind / "checkpoint-4")

    log, earlier = Path(kind, "train.log").read_text(), (RELEASED / kind / "train.log").read_text()
    assert log.startswith(earlier)
    assert re.findall(r"step (\d) +loss", log.removeprefix(earlier)) == list("56789")


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_is_not_resumed_on_other_data(kind):
    for path in Path().glob("*.jsonl"):
        path.write_text(path.read_text().replace("banana", "nab", 1))
    with pytest.raises(truestep.InputError, match=r"data has changed.*If the files are the same.*allow_changed"):
        trainer(kind).train(resume_from_checkpoint=True)


def test_dpo_resumes_with_the_scores_in_its_folder(said):
    shutil.rmtree("cache")
    (run := trainer("dpo")).train(resume_from_checkpoint=True)
    assert not re.search(r"[1-9]\d* pairs? to score", said())
    assert files_in("dpo/reference") == files_in(RELEASED / "dpo" / "reference")
    assert_is_the_unbroken_run(run, "dpo")


def test_dpo_scores_again_with_the_reference_in_its_folder(said):
    """The model that is given is the trained one, so only the stored weights can give the reference's scores."""
    shutil.rmtree("cache")
    next(Path("dpo").rglob("*.scores")).unlink()
    (run := trainer("dpo", model="dpo/checkpoint-4")).train(resume_from_checkpoint=True)
    assert "8 pairs to score, 0 from the cache" in said()
    assert_is_the_unbroken_run(run, "dpo")


def test_a_fresh_run_takes_the_references_scores_from_the_cache(said):
    shutil.rmtree("dpo")
    (run := trainer("dpo", "fresh")).train()
    assert "0 pairs to score, 8 from the cache" in said()
    assert files_in("cache/truestep/reference-v1") == files_in(RELEASED / "cache/truestep/reference-v1")
    assert_is_the_unbroken_run(run, "dpo")


@pytest.mark.parametrize("kind", ["sft", "sft-packed", "dpo"])
def test_cached_tokens_are_left_alone_and_made_again_with_the_same_fingerprint(kind, said):
    """Their key covers the code that made them."""
    trainer(kind).train(resume_from_checkpoint=True)
    assert "tokens come from the cache" not in said()
    assert files_in("cache").items() > files_in(RELEASED / "cache").items()
    now, then = (record_of(folder)["data"]["train"]["fingerprint"] for folder in (kind, RELEASED / kind))
    assert now == then


def test_the_report_shows_the_runs(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(truestep.__file__).parents[1]))  # the code that is under test
    subprocess.run([sys.executable, "-m", "truestep", "report", *KINDS, "--output", "page.html"], check=True)
    page = Path("page.html").read_text(encoding="utf-8")
    shown = json.loads(re.search(r'<script type="application/json" id="runs">(.*?)</script>', page)[1])
    assert [run["name"] for run in shown] == KINDS
    for run, kind in zip(shown, KINDS, strict=True):
        assert run["record"]["run_id"] == record_of(kind)["run_id"]
        assert run["lines"]["loss"] == [[row["step"], row["loss"]] for row in rows_of(f"{kind}/metrics.jsonl")]
