"""The manual's snippets run, on a tiny model; its links lead somewhere; its generated parts are fresh."""

import glob
import gzip
import inspect
import json
import operator
import re
import runpy
import shlex
import shutil
from pathlib import Path

import openpyxl
import pytest

import truestep
from support.images import seeing
from support.runs import history, trainer
from support.text import rows
from truestep.cli.main import main
from truestep.cli.options import parse
from truestep.config.base import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = re.compile(r"HuggingFaceTB/SmolLM2-\d+M-Instruct|\bNAME\b")


def snippets(language):
    found = [
        (f"{page.stem}-{number}", code)
        for page in PAGES
        for number, code in enumerate(re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text("utf-8")), 1)
        if language != "sh" or "truestep " in code
    ]
    return pytest.mark.parametrize("code", [code for _, code in found], ids=[name for name, _ in found])


@pytest.fixture(autouse=True)
def _with_the_files_that_snippets_name():
    def lines(kind):
        return "\n".join(map(json.dumps, rows(kind, 10)))

    shutil.copytree(ROOT / "examples", "examples")
    for name, kind in {"chats.jsonl": "messages", "FILE": "messages", "pairs.jsonl": "chat pair"}.items():
        Path(name).write_text(lines(kind))
    Path("extra").mkdir()
    Path("extra/more.jsonl.gz").write_bytes(gzip.compress(lines("messages").encode()))
    book = openpyxl.Workbook()
    for row in [("Question", "Answer"), *(it.values() for it in rows("completion", 10))]:
        book.active.append(list(row))
    book.save("faq.xlsx")


@snippets("python")
def test_python_runs(code, model_folder):
    if "SmolVLM" in code:
        for it in seeing("idefics3"):
            it.save_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    exec(MODEL.sub(model_folder, code), names := {})
    args = names.get("args")
    if isinstance(args, truestep.DPOConfig | truestep.SFTConfig) and "trainer" not in names:
        is_dpo = isinstance(args, truestep.DPOConfig)
        trainer_class, data = (truestep.DPOTrainer, "pairs.jsonl") if is_dpo else (truestep.SFTTrainer, "chats.jsonl")
        assert trainer_class(model_folder, args=args, train_dataset=data).train().training_loss != 0
    if loss := names.get("compute_loss_func"):
        run = trainer("sft", rows("text", 2), compute_loss_func=loss)
        run.train()
        assert history(run, "penalty")


@snippets("sh")
def test_commands_run(code, model_folder):
    """Those under a launcher are only parsed."""
    for line in code.replace("\\\n", " ").splitlines():
        words = shlex.split(MODEL.sub(model_folder, line), comments=True)
        if "truestep" not in words:
            continue
        arguments = [it for word in words[words.index("truestep") + 1 :] for it in glob.glob(word) or [word]]
        if arguments[0] == "report":
            for folder in arguments[1:3]:
                main(["sft", "--model", model_folder, "--data", "FILE", "--output_dir", folder, "--max_steps", "1"])
        assert main(arguments) == 0 if words[0] == "truestep" else parse(arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def anchors(path):
        titles = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
        return {"", *(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles)}

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    targets = [(page.parent / name if name else page, anchor) for name, anchor in links]
    assert [it for it in targets if not it[0].exists() or (it[1] and it[1] not in anchors(it[0]))] == []


def test_the_generated_pages_are_fresh():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert path.read_text("utf-8") == text, "run `make docs`"


def public_callables():
    for name in (*truestep.__all__, *(f"losses.{it}" for it in truestep.losses.__all__)):
        found = operator.attrgetter(name)(truestep)
        # A setting is documented by its field's help, and an error takes only its message.
        if callable(found) and not (inspect.isclass(found) and issubclass(found, Settings | Exception)):
            yield name, found
        for part, method in inspect.getmembers(found, inspect.isfunction) if inspect.isclass(found) else ():
            if not part.startswith("_") and method.__module__.startswith("truestep"):
                yield f"{name}.{part}", method


def test_every_public_class_and_function_documents_its_arguments():
    undocumented = [
        f"{name}({argument})"
        for name, found in public_callables()
        if name != "Seq2SeqTrainer"  # whose docstring refers to those of `Trainer`
        for argument in inspect.signature(found).parameters
        if argument != "self" and not argument.startswith("_")
        if not re.search(rf"[`{{]{argument}[`}}]|^ *(\**\w+, )*\**{argument}[:,]", found.__doc__ or "", re.MULTILINE)
    ]
    assert not undocumented
