"""A password inside a URL is in no file, log or message."""

import json
import logging
import sys
import time
from pathlib import Path

import pytest

from support.text import rows
from truestep import InputError, SFTConfig
from truestep.cli.main import main
from truestep.tracking import secrets
from truestep.urls import without_passwords


@pytest.fixture(autouse=True)
def _no_secret_is_known(monkeypatch):
    monkeypatch.setattr(secrets, "_known", {})


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("socks5h://me:p@s:s/w#r?d%40@proxy:80/a", "socks5h://me:<hidden>@proxy:80/a"),
        ("see 'redis://:pw@a' or ftp://me:pw@b.", "see 'redis://:<hidden>@a' or ftp://me:<hidden>@b."),
        ("https:/me:pw@host/a.csv", "https:/me:<hidden>@host/a.csv"),
        ("https://abc123@host/repo", "https://<hidden>@host/repo"),
        (
            "https://h/a?v=1&X-Amz-Signature=abc&access_token=d",
            "https://h/a?v=1&X-Amz-Signature=<hidden>&access_token=<hidden>",
        ),
        *((it, it) for it in ("http://host:80/a?monkey=1 me@host", "hf://datasets/a/b@main", "ssh://git@host/a")),
        *((it, it) for it in (f"http://{host}?to=ann@a.org" for host in ("h:8080/a", "h:80", "h", "[::1]:80/a"))),
        ("http://me:1234@h:80/a", "http://me:<hidden>@h:80/a"),
    ],
)
def test_only_the_secret_of_a_url_is_hidden(url, shown):
    assert without_passwords({url: [url]}) == {shown: [shown]}


@pytest.mark.parametrize("piece", ["a://", "a:/", "a:@", "/", "?token", "&a", "@a/", "'a"])
def test_long_text_is_not_slow(piece):
    text, started = "a://b:" + piece * 50_000, time.process_time()
    secrets.learn({"a": text + " "})
    secrets.hidden(text)
    assert time.process_time() - started < 2


def test_a_value_from_a_url_is_hidden_elsewhere_only_if_it_may_be_a_secret():
    harmless = ["linear", "cosine_with_min_lr", "postgres", "http://localhost:8080/stop?email=ann@example.com"]
    urls = [f"https://h/?key={it}" for it in (*harmless[:2], "a81Kx02b")] + ["db://me:postgres@h", harmless[3]]
    secrets.learn({"urls": urls})
    assert secrets.hidden([*harmless, "a81Kx02b", "port 'postgres@h'"]) == [*harmless, "<hidden>", "port '<hidden>@h'"]


def test_python_gets_no_password_from_an_error_or_the_settings():
    with pytest.raises(InputError) as refusal:
        SFTConfig(seed="x" * 280 + " http://me:hunter2" + "2" * 50 + "@proxy")
    args = SFTConfig(model_init_kwargs={"proxies": {"http": "http://me:hunter2@proxy"}})
    assert "hunter2" not in f"{refusal.value} {args.to_json_string()} {args!r}"
    assert "hunter2" in args.model_init_kwargs["proxies"]["http"]


def test_a_run_writes_and_prints_no_password(model_folder, capfd, caplog, monkeypatch):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows("text", 4))))
    proxies = {
        "http": "http://me:hunter2 a'b@c@proxy.invalid:1",
        "ftp://me:hunter3@x.invalid": "me:hunter4@proxy.invalid:1",
    }
    Path("c.yaml").write_text("run_name: db://me:hunter5%40@db.invalid/?token=hunter6")
    flags = ["sft", "--model", model_folder, "--data", "rows.jsonl", "--output_dir", "out", "--config", "c.yaml"]
    flags += ["--max_steps", "1", "--save_steps", "1", "--report_to", "tensorboard"]
    flags += ["--model_init_kwargs", json.dumps({"proxies": proxies})]
    monkeypatch.setattr(sys, "argv", ["truestep", *flags])
    assert main(flags) == 0
    logging.getLogger("huggingface_hub").warning("%s is refused", "hunter5@")
    assert main([*flags, "--data", "https://me:hunter7@x.invalid/a.csv", "--output_dir", "failed"]) == 2
    files = [path for folder in ("out", "failed") for path in Path(folder).rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter" in path.read_bytes()] == []
    assert "me:<hidden>@proxy.invalid" in Path("out/run.json").read_text()
    said = "".join(capfd.readouterr()) + caplog.text
    assert ("hunter" in said, "is a URL" in said, "<hidden> is refused" in said) == (False, True, True)
