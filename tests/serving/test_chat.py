import io
import json
import os
import pty
import select
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.models import tiny_model
from support.serving import bytes_tokenizer, greedy, pieces_tokenizer, saved, system, train
from support.text import CHATML, assistant, rows, tokenizer, user
from truestep import SFTConfig, SFTTrainer
from truestep.cli.main import main
from truestep.models.loading import ModelSource
from truestep.serving import trained
from truestep.serving.conversation import TextStream
from truestep.serving.prompter import Prompter
from truestep.serving.trained import open_trained
from truestep.tracking.console import printable, show_messages

slow = pytest.mark.slow


@pytest.fixture
def chat(monkeypatch, capsys):
    """Pipe text into the command, and return what it prints."""

    def run(model, text, *flags, status=0):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode(errors="surrogateescape"))))
        assert main(["chat", "--model", model, "--temperature", "0", "--max_new_tokens", "6", *flags]) == status
        return capsys.readouterr()[bool(status)]

    return run


@pytest.fixture
def prompts(monkeypatch):
    """The tokens that `generate` is given."""
    seen, generate = [], transformers.LlamaForCausalLM.generate

    def watched(self, *positional, **named):
        seen.extend(named["input_ids"].tolist() if "streamer" in named else ())
        return generate(self, *positional, **named)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", watched)
    return seen


def plain_answers(folder, questions, head=()):
    model, tok = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    model.generation_config.eos_token_id = [tok.eos_token_id, tok.convert_tokens_to_ids("<|close|>")]
    messages, printed = list(head), ""
    for question in questions:
        answer = greedy(model, tok, [*messages, user(question)], 6)
        messages += [user(question), assistant(answer)]
        printed += printable(answer) + "\n"
    return printed


def test_piped_turns_get_the_greedy_answers_of_transformers_with_their_history(chat, model_folder, said):
    expected = plain_answers(model_folder, ["why", "the fox"], [system("rain")])
    expected += plain_answers(model_folder, ["the fox"], [system("rain")])
    assert chat(model_folder, "\ufeffwhy\r\n\nthe fox\n/clear\nthe fox", "--system", "rain") == expected
    assert "cut off after 6 tokens, by --max_new_tokens" in said()


@slow
def test_an_interrupted_run_with_an_adapter_is_prompted_as_its_rows_were(chat, model_folder, said):
    talks = [{"messages": [system("be red"), *it["messages"]]} for it in rows("messages", 4)]
    train(model_folder, talks, "--use_peft", "--save_steps", "1", "--max_steps", "3")
    Path("run/metrics.jsonl").write_text("")
    chat("run", "")
    assert "may be older than run/checkpoint-3" in said()
    os.remove("run/adapter_model.safetensors"), os.remove("run/adapter_config.json")
    Path("run/checkpoint-3/adapter_model.safetensors").write_text("cut")
    assert chat("run", "why\n") == plain_answers("run/checkpoint-2", ["why"], [system("be red")])
    assert "Passing over run/checkpoint-3" in said()
    assert chat("run/checkpoint-1", "why\n", "--system", "") == plain_answers("run/checkpoint-1", ["why"])


def with_kwargs(**kwargs):
    return {"messages": [user("a"), assistant("b")], "chat_template_kwargs": kwargs}


SWITCHED = CHATML + "{% if add_generation_prompt and not enable_thinking %}<think></think>{% endif %}"
ASKED = "<|open|>user\nwhy<|close|>\n<|open|>assistant\n"
FORMS = {
    "prompts": (CHATML, rows("completion", 4), [], "<s>why"),
    "prompts in a frame": (
        CHATML,
        [{"prompt": f'Sort "\\:\nthe {it}?\nLabel:', "completion": " yes"} for it in ("rain", "fox")],
        [],
        '<s>Sort "\\:\nwhy\nLabel:',
    ),
    "one prompt": (CHATML, [{"prompt": "a\nb\nc", "completion": it} for it in "xy"], [], "<s>why"),
    "texts": (CHATML, rows("text", 4), [], "<s>why"),
    "prompts as chat": (CHATML, rows("completion", 4), ["--as_chat", "true"], ASKED),
    "no template": (None, [{"question": "a", "answer": "b"}], [], "<s>why\n\n"),
    "another's template": (None, rows("messages", 4), ["--chat_template_path", "new.jinja", "--use_peft"], None),
    "arguments": ("{{ tone }}{{ day }}" + CHATML, [with_kwargs(tone="red", day=it) for it in "xy"], [], "red" + ASKED),
    "reasoning": (SWITCHED, [{"messages": [user("a"), assistant("<think>x</think>b")]}], [], ASKED),
    "several system prompts": (
        CHATML,
        [{"messages": [system(it), user("a"), assistant("b")]} for it in "xy"],
        [],
        ASKED,
    ),
}


@pytest.mark.parametrize("form", [pytest.param(it, marks=[slow] * (it != "prompts in a frame")) for it in FORMS])
def test_a_model_is_prompted_in_the_form_of_its_training_rows(chat, prompts, form):
    template, data, flags, expected = FORMS[form]
    Path("new.jinja").write_text(CHATML.replace("open", "new"))
    chat(train(saved("model", bytes_tokenizer(template)), data, *flags), "why\n")
    tok = AutoTokenizer.from_pretrained("run")
    assert prompts == [tok.encode(expected or ASKED.replace("open", "new"), add_special_tokens=False)]


@slow
@pytest.mark.parametrize(
    ("command", "row", "flags"),
    [
        ("dpo", {"chosen": [assistant("a")], "rejected": [assistant("b")]}, []),
        ("grpo", {"answer": "a"}, ["--reward_funcs", "think_format_reward", "--max_completion_length", "2"]),
    ],
)
def test_other_methods_record_the_system_prompt_too(chat, prompts, model_folder, command, row, flags):
    data = [{"prompt": [system("rain"), user(str(it))], **row} for it in range(8)]
    run = train(model_folder, data, *flags, command=command)
    chat(run, "why\n")
    assert tokenizer().decode(prompts[-1]) == "<|open|>system\nrain<|close|>\n" + ASKED


@slow
def test_the_rows_text_is_named_in_a_hint_and_stays_out_of_the_report(chat, prompts, model_folder, said):
    sides = {"chosen": "\n\nAssistant: the fox", "rejected": "\n\nAssistant: the hill"}
    data = [{side: f"\n\nHuman: {it}{answer}" for side, answer in sides.items()} for it in ("why", "rain")]
    chat(train(model_folder, data, command="dpo"), "Human: today\n")
    assert tokenizer().decode(prompts[-1]) == "\n\nHuman: today\n\nAssistant:"
    assert "write a turn as 'Human: ...'" in said()
    assert "Human" not in Path("run/report.html").read_text(encoding="utf-8")


def test_an_earlier_release_s_record_tells_plain_text_and_as_chat_overrides_it(chat, prompts, model_folder, said):
    shutil.copytree(model_folder, "run")
    record = {"settings": {}, "data": {"train": {"format": "prompt + completion, as plain text"}}}
    Path("run/run.json").write_text(json.dumps(record))
    chat("run", "why\nrain\n")
    assert "trained without its chat template" in said()
    chat("run", "why\n", "--as_chat", "true")
    assert list(map(tokenizer().decode, prompts)) == ["why", "rain", ASKED]
    assert "no place for a system prompt" in chat("run", "", "--system", "a", status=2)


def test_a_full_context_is_said(chat, prompts, said):
    saved("model", model=tiny_model(max_position_embeddings=32))
    chat("model", "why\nrain\nfox\n")
    assert "context of 32 tokens is full, so it forgets the 2 earliest turns" in said()
    assert tokenizer().decode(prompts[-1]).endswith("fox<|close|>\n<|open|>assistant\n")
    chat("model", " ".join(["fox"] * 20))
    assert "by the end of the model's context" in said()
    assert "Line 2 of the input: The prompt has" in chat("model", "\n" + "fox " * 40, status=2)


@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_characters_that_are_split_over_tokens_are_written_whole(style):
    tok, pieces = tokenizer() if style == "bytes" else pieces_tokenizer("."), []
    stream = TextStream(tok, [1], pieces.append)
    for ids in [[0], *([it] for it in tok.encode("a雨é😀 b", add_special_tokens=False)), [1]]:
        stream.put(torch.tensor(ids))
    stream.end()
    assert pieces == list("a雨é😀 b")


def parrot(text):
    """Save a model that writes one token for ever."""
    model, tok = tiny_model(max_position_embeddings=100_000), tokenizer()
    model.model.embed_tokens.weight.data[:, 0] = 100
    model.lm_head.weight.data.zero_()[tok.encode(text)[0], 0] = 1
    return saved("model", tok, model)


def test_escape_codes_stay_text(chat):
    assert chat(parrot("\x1b"), "why\n") == "\\x1b" * 6 + "\n"


@slow
def test_a_temperature_samples(chat, model_folder):
    assert len({chat(model_folder, "why\n", "--temperature", "5") for _ in range(3)}) == 3


def test_what_cannot_talk_is_refused_by_name(chat, model_folder):
    configs = {
        "a reward model": transformers.LlamaConfig(architectures=["LlamaForSequenceClassification"]),
        "a BertForMaskedLM, which writes no text": transformers.BertConfig(architectures=["BertForMaskedLM"]),
        "an encoder-decoder": transformers.T5Config(),
        "has no tokenizer": transformers.LlamaConfig(),
    }
    for message, config in configs.items():
        config.save_pretrained("model")
        assert message in chat("model", "", status=2)
    assert "failed to answer" in chat(model_folder, "why", "--temperature", "1e-40", status=2)
    assert "Line 1 of the input: It is not text" in chat(model_folder, "\udcff\n", status=2)


@slow
def test_in_a_terminal_ctrl_c_stops_an_answer_and_ctrl_d_ends():
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", sys.executable, "-m", "truestep", "chat", "--model", parrot("x")]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen([*command, "--max_new_tokens", "90000"], env=os.environ | {"TERM": "dumb"}, **streams)

    def after(keys, wanted):
        os.write(ours, keys)
        screen, deadline = b"", time.monotonic() + 120
        while wanted not in screen:
            assert select.select([ours], [], [], max(0, deadline - time.monotonic()))[0], screen
            screen += os.read(ours, 4096)
        time.sleep(0.2)  # readline handles a signal only once it waits
        return screen

    try:
        assert b"Ctrl-D ends" in after(b"", b">>> ")
        for _ in range(2):
            after(b"why\n", b"xxx")
            assert b"Traceback" not in after(b"\x03", b">>> ")
        after(b"half a line", b"line")
        after(b"\x03", b">>> ")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours), os.close(theirs)


@slow
def test_a_reader_that_leaves_ends_the_command_quietly():
    command = f"echo why | {sys.executable} -m truestep chat --model {parrot('x')} --max_new_tokens 90000 | head -c 3"
    done = subprocess.run(["bash", "-o", "pipefail", "-c", command], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, b"xxx")
    assert b"Error" not in done.stderr


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_runs_on_a_gpu(chat, model_folder):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert chat(model_folder, "why\nthe fox\n") == plain_answers(model_folder, ["why", "the fox"])
    assert torch.cuda.max_memory_allocated() > before


def test_only_a_folder_is_said_to_lack_its_run(model_folder, monkeypatch, capsys):
    show_messages()
    Prompter(open_trained(model_folder, "auto", False).tokenizer, {}, None, None)
    assert capsys.readouterr().err.count("run.json") == 1
    monkeypatch.setattr(trained, "ModelSource", lambda _, *rest, **named: ModelSource(model_folder, *rest, **named))
    Prompter(open_trained("owner/on-the-hub", "auto", False).tokenizer, {}, None, None)
    assert "run.json" not in capsys.readouterr().err


@slow
def test_a_stream_is_said_to_be_judged_by_its_first_rows(model_folder, capsys):
    import datasets  # late, as `make gpu-check` reads this file where it is missing

    data = datasets.Dataset.from_list([{"messages": [system("Be brief."), user("why"), assistant("no")]}] * 8)
    SFTTrainer(model_folder, SFTConfig("run", max_steps=1), train_dataset=data.to_iterable_dataset()).train()
    found = open_trained("run", "auto", False)
    Prompter(found.tokenizer, found.record, None, None)
    assert "the stream's first rows had: 'Be brief.'" in capsys.readouterr().err
