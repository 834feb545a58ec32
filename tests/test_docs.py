"""The manual's snippets run, on a tiny model; its links lead somewhere; its generated parts are fresh.

Only the first snippet of each page runs by default; `pytest tests/test_docs.py -m ""` runs them all.
"""

import doctest
import glob
import gzip
import inspect
import json
import operator
import re
import shlex
import shutil
import subprocess
from functools import cache
from itertools import pairwise, takewhile
from pathlib import Path

import openpyxl
import pytest
import transformers as hf

import generate
import truestep
from building import api, docstrings
from support.images import seeing
from support.models import VOCABULARY_SIZE
from support.rewards import classifier
from support.runs import history, trainer
from support.text import rows, tokenizer
from truestep.cli import options
from truestep.cli.main import main
from truestep.cli.methods import METHODS
from truestep.config.base import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
WITH_SNIPPETS = [it for it in PAGES if it.parent.name != "tutorials"]  # which have tests of their own
MODEL = re.compile(r"HuggingFaceTB/SmolLM2-\d+M-Instruct|\bNAME\b")
BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")
NAMES_A_MODEL = ("--model", "--baseline", "--ref_model", "--teacher_model", "--teacher_model_name_or_path")


def snippets(language):
    found = []
    for page in WITH_SNIPPETS:
        blocks = BLOCK.findall(page.read_text("utf-8").partition(generate.MARK)[0])
        runnable = [(kind, code) for kind, code in blocks if kind == "python" or (kind == "sh" and commands(code))]
        found += [
            pytest.param(code, id=f"{page.stem}-{number}", marks=[pytest.mark.slow] * (number > 1))
            for number, (kind, code) in enumerate(runnable, 1)
            if kind == language
        ]
    return pytest.mark.parametrize("code", found)


def commands(code):
    """For each `truestep` in a shell snippet: the words before it, and its arguments up to a pipe or a redirection."""
    found = []
    for line in code.replace("\\\n", " ").splitlines():
        if "truestep " in line and "truestep" in (words := shlex.split(line, comments=True)):
            at = words.index("truestep")
            found.append((words[:at], list(takewhile(lambda it: it not in ("|", "<", ">", "&&"), words[at + 1 :]))))
    return found


@pytest.fixture(autouse=True, scope="module")
def _with_one_parser():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(options, "build_parser", cache(options.build_parser))
        yield


@pytest.fixture(scope="module")
def earlier_run(model_folder, tmp_path_factory):
    """Makes a folder that a snippet takes for granted: that of a run with an adapter."""

    @cache
    def trained():
        run = str(tmp_path_factory.mktemp("earlier") / "run")
        flags = ["--data", "FILE", "--output_dir", run, "--use_peft", "--max_steps", "1"]
        assert main(["sft", "--model", model_folder, *flags]) == 0
        return run

    return lambda folder: Path(folder).exists() or shutil.copytree(trained(), folder)


@pytest.fixture
def _with_the_files_that_snippets_name():
    def lines(kind):
        return "\n".join(map(json.dumps, rows(kind, 10)))

    shutil.copytree(ROOT / "examples", "examples")
    Path("docs/tutorials").mkdir(parents=True)
    shutil.copy(ROOT / "docs/tutorials/support.csv", "docs/tutorials")
    for name in ("FILE", "chats.jsonl", "test.jsonl", "held-out.jsonl"):
        Path(name).write_text(lines("messages"))
    Path("pairs.jsonl").write_text(lines("chat pair"))
    Path("prompts.jsonl").write_text("\n".join(json.dumps({"prompt": it["text"]}) for it in rows("text", 4)))
    Path("thumbs.csv").write_text("question,answer,thumbs\nwhy,rain falls,up\nwho runs,the fox,down\n")
    Path("extra").mkdir()
    Path("extra/more.jsonl.gz").write_bytes(gzip.compress(lines("messages").encode()))
    book = openpyxl.Workbook()
    for row in [("Question", "Answer"), *(it.values() for it in rows("completion", 10))]:
        book.active.append(list(row))
    book.save("faq.xlsx")


@snippets("python")
@pytest.mark.usefixtures("_with_the_files_that_snippets_name")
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
@pytest.mark.usefixtures("_with_the_files_that_snippets_name")
def test_commands_run(code, model_folder, earlier_run, monkeypatch):
    """In one process, and briefly. Those under another launcher are only parsed, below."""
    for before, words in commands(MODEL.sub(model_folder, code)):
        if before and before[-1] != "|":
            continue
        arguments = [it for word in words for it in glob.glob(word) or [word]]
        if "--nproc_per_node" in arguments:
            arguments[arguments.index("--nproc_per_node") + 1] = "1"
        if arguments[0] in METHODS:
            arguments += ["--max_steps", "2"]
        if arguments[0] == "chat" or "--generate" in arguments:
            arguments += ["--max_new_tokens", "4"]
        reported = takewhile(lambda it: not it.startswith("--"), arguments[1:]) if arguments[0] == "report" else ()
        for folder in (*reported, *(value for flag, value in pairwise(arguments) if flag in NAMES_A_MODEL)):
            earlier_run(folder)
        Path("piped").write_bytes(subprocess.check_output(before[:-1], timeout=10) if before else b"")
        with Path("piped").open(encoding="utf-8") as piped:
            monkeypatch.setattr("sys.stdin", piped)
            assert main(arguments) == 0


def test_every_command_parses():
    for page in WITH_SNIPPETS:
        for kind, code in BLOCK.findall(page.read_text("utf-8")):
            for _, arguments in commands(code) if kind == "sh" else ():
                assert {"--help", "--version"} & {*arguments} or options.parse(arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    def anchors(path):
        titles = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", path.read_text("utf-8")))
        return {"", *(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles)}

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text("utf-8")))
    targets = [(page.parent / name if name else page, anchor) for name, anchor in links]
    assert [it for it in targets if not it[0].exists() or (it[1] and it[1] not in anchors(it[0]))] == []


def test_every_page_opens_with_an_example():
    assert [it.name for it in PAGES if "\n```" not in it.read_text("utf-8").partition("\n## ")[0]] == []


def test_the_generated_pages_are_fresh():
    for path, text in generate.pages().items():
        assert path.read_text("utf-8") == text, "run `make docs`"


def test_every_public_name_has_an_entry_in_the_api_reference():
    pages = "".join(it.read_text("utf-8") for it in ROOT.glob("docs/api/*.md"))
    entries = {*re.findall(r"(?m)^#{2,3} `([\w.]+)`$", pages), "losses", "rewards"}
    names = {name.removeprefix("losses.") for name, _ in public_callables()}
    names |= {*truestep.__all__, *truestep.rewards.__all__}
    assert [it for it in names if it not in entries and it.partition(".")[2] not in entries] == []  # or it is inherited


def examples():
    """Those that build a trainer of their own are slow, and much like the first snippets of the methods' pages."""
    found = api.public() | api.methods(truestep.Trainer)
    shown = {name: code for name, it in found.items() if (code := docstrings.example(it))}
    return [pytest.param(it, id=name, marks=[pytest.mark.slow] * ("Trainer(" in it)) for name, it in shown.items()]


def save_models_named_in(code, model_folder):
    def t5():
        sizes = {"vocab_size": VOCABULARY_SIZE, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1}
        return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0))

    for folder in re.findall(r'(?<!Config\()"(runs/(?:sft|small|large))"', code):
        shutil.copytree(model_folder, folder)
    others = {
        "runs/reward-model": classifier,
        "sentence-transformers/all-MiniLM-L6-v2": lambda: classifier("bert", num_labels=2),
        "google-t5/t5-small": t5,
    }
    for folder in (it for it in others if it in code):
        others[folder]().save_pretrained(folder)
        tokenizer().save_pretrained(folder)


@pytest.mark.parametrize("code", examples())
@pytest.mark.usefixtures("_with_the_files_that_snippets_name")
def test_the_docstrings_examples_run(code, model_folder, monkeypatch, request):
    monkeypatch.setattr("sys.argv", ["train.py"])
    save_models_named_in(code, model_folder)
    if "push_to_hub" in code:
        request.getfixturevalue("hub")
    if code.startswith(">>>"):
        session = doctest.DocTestParser().get_doctest(code, {}, "example", None, 0)
        assert doctest.DocTestRunner().run(session).failed == 0
        return
    if "trainer." in code and "trainer =" not in code:
        code = BLOCK.search((ROOT / "docs/api/methods.md").read_text("utf-8"))[2] + code
    exec(MODEL.sub(model_folder, code), {})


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
