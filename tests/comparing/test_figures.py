"""Each figure of `truestep eval`, against plain transformers on one row at a time."""

import gc
import math
import re
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from scipy import stats
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from support.images import answer_log_probs, image_rows, seeing
from support.models import tiny_model
from support.text import CHATML, assistant, rows, token_rows, tokenizer, user
from truestep.models.loading import ModelSource

slow = pytest.mark.slow


def load(folder):
    is_adapter = Path(folder, "adapter_config.json").exists()
    loader = AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM
    return loader.from_pretrained(folder).eval(), AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def plainly(loaded, prompt, answer, cut=None):
    """Give the log-prob of each token of an answer, up to the one that closes it, and whether it was the likeliest."""
    model, tok = loaded
    start = len(tok.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False))
    ids = torch.tensor(tok.apply_chat_template(prompt + answer, return_dict=False)[:cut])
    logits = model(ids[None]).logits[0, start - 1 : -1]
    return logits.log_softmax(-1).gather(1, ids[start:, None])[:, 0].numpy(), (logits.argmax(-1) == ids[start:]).numpy()


def greedily(loaded, prompt, most):
    model, tok = loaded
    ids = torch.tensor([tok.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)])
    stops = tok.convert_tokens_to_ids(["</s>", "<|close|>"])
    written = model.generate(input_ids=ids, do_sample=False, max_new_tokens=most, eos_token_id=stops, pad_token_id=1)
    return tok.decode(written[0, ids.shape[1] :], skip_special_tokens=True)


def column(lines, name):
    return [it[name] for it in lines]


def total(name, screen):
    """Read the first line of the totals for a figure: its rows, its means, the difference and its interval."""
    return [float(it) for it in re.findall(r"[-+]?\d+\.?\d*", re.search(rf"(?m)^  {name} (.*)", screen)[1])]


def test_each_rows_loss_and_the_totals(evaluate, model_folder, other_folder):
    data = rows("chat completion", 7)
    lines, screen = evaluate(model_folder, data, "--baseline", other_folder)
    assert column(lines, "row") == list(range(7))
    means = []
    for prefix, loaded in ("", load(model_folder)), ("baseline_", load(other_folder)):
        log_probs, hits = zip(*(plainly(loaded, it["prompt"], it["completion"]) for it in data), strict=True)
        assert column(lines, f"{prefix}loss") == pytest.approx([-it.mean() for it in log_probs], rel=1e-5)
        assert column(lines, f"{prefix}token_accuracy") == pytest.approx([it.mean() for it in hits])
        assert column(lines, f"{prefix}tokens") == list(map(len, hits))
        means.append(-np.concatenate(log_probs).mean())
    *figures, low, high = total("loss", screen)
    assert figures == pytest.approx([7, *means, means[0] - means[1]], abs=1e-4)
    assert low < means[0] - means[1] < high


def test_a_row_keeps_its_index_where_others_are_dropped_or_cut(evaluate, model_folder):
    Path("faq.csv").write_text(f"Question,Answer\nwhy,yes\n\n{'fox ' * 40},no\nrain\nhill,{'red ' * 40}\n")
    lines, screen = evaluate(model_folder, "faq.csv", "--max_length", 24, "--on_bad_row", "skip")
    assert [(it["row"], it["line"], it["baseline_loss"]) for it in lines] == [(0, 2, None), (3, 6, None)]
    cut, _ = plainly(load(model_folder), [user("hill")], [assistant("red " * 40)], cut=24)
    assert lines[1]["loss"] == pytest.approx(-cut.mean(), rel=1e-5)
    assert re.search(r"(?m)^2 rows \((2 dropped|1 dropped, 1 unreadable), 1 cut\)$", screen)


@slow
def test_a_text_that_is_split_is_one_row(evaluate, model_folder):
    (model, tok), text = load(model_folder), "the red fox runs over a quiet hill today"
    [line], _ = evaluate(model_folder, [{"text": text}], "--max_length", 5)
    ids = torch.tensor([tok(f"{text}</s>")["input_ids"]])
    pieces = [ids[:, at : at + 5] for at in range(0, ids.shape[1] - 1, 4)]
    expected = sum(model(it, labels=it).loss.item() * (it.shape[1] - 1) for it in pieces) / (ids.shape[1] - 1)
    assert line["loss"] == pytest.approx(expected, rel=1e-5)


def test_pairs(evaluate, model_folder, other_folder):
    data = rows("chat pair", 6)
    lines, screen = evaluate(model_folder, data, "--baseline", other_folder)
    margins = []
    for prefix, loaded in ("", load(model_folder)), ("baseline_", load(other_folder)):
        chosen, rejected = (
            [plainly(loaded, it["prompt"], it[side])[0] for it in data] for side in ("chosen", "rejected")
        )
        margins.append(np.array([a.sum() - b.sum() for a, b in zip(chosen, rejected, strict=True)]))
        assert column(lines, f"{prefix}loss") == pytest.approx([-it.mean() for it in chosen], rel=1e-5)
        assert column(lines, f"{prefix}margin") == pytest.approx(margins[-1], abs=1e-3)
        assert column(lines, f"{prefix}preference_accuracy") == list(margins[-1] > 0)
    rewards = 0.1 * (margins[0] - margins[1])
    assert column(lines, "reward_margin") == pytest.approx(rewards, abs=1e-4)
    assert total("margin", screen)[-2:] == pytest.approx(stats.ttest_rel(*margins).confidence_interval(), abs=1e-3)
    expected = stats.ttest_1samp(rewards, 0).confidence_interval()
    assert total("reward_margin", screen)[-2:] == pytest.approx(expected, abs=1e-3)
    assert total("reward_accuracy", screen)[1] == pytest.approx(100 * (rewards > 0).mean(), abs=0.1)


@slow
def test_thumbs(evaluate, model_folder, other_folder):
    data = [it | {"label": at % 3 > 0} for at, it in enumerate(rows("chat completion", 8))]
    lines, screen = evaluate(model_folder, data, "--baseline", other_folder)
    ours, theirs = (
        [plainly(load(name), it["prompt"], it["completion"])[0] for it in data] for name in (model_folder, other_folder)
    )
    assert column(lines, "loss") == pytest.approx([-it.mean() for it in ours], rel=1e-5)
    good, rewards = (
        np.array(column(lines, "label")),
        0.1 * np.array([(a - b).sum() for a, b in zip(ours, theirs, strict=True)]),
    )
    assert list(good) == column(data, "label")
    assert column(lines, "reward_accuracy") == list((rewards > 0) == good)
    of_good = np.concatenate([it for it, is_good in zip(ours, good, strict=True) if is_good])
    assert total("loss", screen)[:2] == pytest.approx([5, -of_good.mean()], abs=1e-4)
    assert total("reward_margin", screen)[1] == pytest.approx(rewards[good].mean() - rewards[~good].mean(), abs=1e-4)


@slow
@pytest.mark.parametrize("flags", [[], ["--use_peft"]])
def test_a_reward_model(evaluate, train, model_folder, flags):
    data = rows("chat pair", 5, seed=1)
    lines, _ = evaluate(train("reward", rows("chat pair", 8), "--learning_rate", 0.01, *flags), data)
    model, tok = (
        AutoModelForSequenceClassification.from_pretrained("run", num_labels=1),
        AutoTokenizer.from_pretrained("run"),
    )

    def reward(row, side):
        return model(
            torch.tensor([tok.apply_chat_template(row["prompt"] + row[side], return_dict=False)])
        ).logits.item()

    margins = [reward(it, "chosen") - reward(it, "rejected") for it in data]
    assert column(lines, "margin") == pytest.approx(margins, abs=1e-5)
    assert column(lines, "loss") == pytest.approx([math.log1p(math.exp(-it)) for it in margins], abs=1e-5)
    assert column(lines, "preference_accuracy") == [it > 0 for it in margins]
    assert "is a reward model and" in evaluate("run", data, "--baseline", model_folder, status=2)[1]
    assert "--generate has no effect" in evaluate("run", data, "--generate", status=2)[1]


@slow
@pytest.mark.parametrize("place", ["run", "run/checkpoint-1"])
@pytest.mark.parametrize("flags", [[], ["--use_peft"]])
def test_a_run_is_read_as_it_was_trained(evaluate, train, place, flags):
    Path("faq.csv").write_text(
        "".join(f"{a},{b}\n" for a, b in [("x", "y"), ("żółw", "red " * 30), ("why", "no")]), "cp1250"
    )
    given = ["--columns", "prompt=x,completion=y", "--encoding", "cp1250", "--max_length", 30, "--save_steps", 1]
    train("sft", "faq.csv", *given, "--learning_rate", 0.01, *flags)
    lines, screen = evaluate(place, "faq.csv")
    expected, _ = plainly(load(place), [user("żółw")], [assistant("red " * 30)], cut=30)
    assert lines[0]["loss"] == pytest.approx(-expected.mean(), rel=1e-5)
    assert re.search(r"read as in run, with .*max_length=30", screen)
    assert evaluate(place, "faq.csv", "--max_length", 31)[0][0]["tokens"] == len(expected) + 1
    assert len(evaluate(place, rows("messages", 2))[0]) == 2  # which lack the run's columns


def test_greedy_answers_and_exact_match(evaluate, model_folder):
    prompts = [[user("why")], [user("rain"), assistant("no"), user("the hill")], [user("fox")]]
    answers = [greedily(load(model_folder), it, 4) for it in prompts]
    expected = [f" {answers[0]}\n", answers[1], answers[2] + "."]
    data = [{"messages": [*it, assistant(answer)]} for it, answer in zip(prompts, expected, strict=True)]
    lines, screen = evaluate(model_folder, data, "--max_new_tokens", 4)
    assert (column(lines, "answer"), column(lines, "exact_match")) == (answers, [1, 1, 0])
    assert total("exact_match", screen) == [3, 66.7]
    assert "were cut off (--max_new_tokens 4)" in screen


@slow
def test_prompts_are_judged_by_their_column_and_by_reward_functions(evaluate, model_folder, other_folder):
    Path("judge.py").write_text(
        "def size(completions, bonus, **_):\n    print('noise')\n"
        "    return [len(c[0]['content']) + b for c, b in zip(completions, bonus)]"
    )
    prompts = [[user(it)] for it in ("why", "rain", "the hill")]
    ours, theirs = ([greedily(load(name), it, 5) for it in prompts] for name in (model_folder, other_folder))
    data = [{"prompt": it, "truth": ours[0], "bonus": at} for at, it in enumerate(prompts)]
    flags = ["--reward_funcs", "judge.py:size", "pattern('')", "--max_new_tokens", 5, "--columns", "completion=truth"]
    lines, _ = evaluate(model_folder, data, "--baseline", other_folder, *flags)
    for prefix, answers in ("", ours), ("baseline_", theirs):
        assert column(lines, f"{prefix}rewards/size") == [len(it) + at for at, it in enumerate(answers)]
        assert column(lines, f"{prefix}reward") == [len(it) + at + 1 for at, it in enumerate(answers)]
        assert column(lines, f"{prefix}exact_match") == [it == ours[0] for it in answers]


@slow
@pytest.mark.parametrize(("reward", "is_taken"), [("length(2)", True), ("judge.py:one", False)])
def test_only_a_runs_built_in_rewards_are_taken_unasked(evaluate, train, monkeypatch, reward, is_taken):
    Path("judge.py").write_text("def one(completions, **_):\n    return [1] * len(completions)")
    monkeypatch.setattr("sys.argv", ["truestep", "grpo", "--reward_funcs", reward])
    data = [{"prompt": f"why {at}", "answer": at} for at in range(4)]
    lines, screen = evaluate(train("grpo", data, "--reward_funcs", reward, "--max_completion_length", 4), data)
    assert [it.get("reward") for it in lines] == [-1 if is_taken else None] * 4
    assert ("only if --reward_funcs names them" in screen) != is_taken
    assert (column(lines, "expected"), column(lines, "trained_on")) == (list("0123"), [True] * 4)


def with_tokenizer(folder, changed):
    shutil.copytree(folder, "baseline")
    Path("baseline/chat_template.jinja").unlink()
    changed.save_pretrained("baseline")
    return "baseline"


@slow
@pytest.mark.parametrize("change", ["tokens", "template"])
def test_a_baseline_with_other_tokens_is_compared_by_bytes(evaluate, model_folder, other_folder, change):
    changed = tokenizer(CHATML.replace("<|close|>\n", "</s>") if change == "template" else CHATML)
    changed.add_tokens(["red fox"] * (change == "tokens"))
    data = [{"prompt": [user("why")], "completion": [assistant(it)]} for it in ("red fox", "a hill", "no")]
    lines, screen = evaluate(model_folder, data, "--baseline", with_tokenizer(other_folder, changed))
    assert column(lines, "baseline_loss") == [None] * 3
    assert "loss per token is not comparable" in screen
    for prefix, name in ("", model_folder), ("baseline_", "baseline"):
        nats = -plainly(load(name), data[0]["prompt"], data[0]["completion"])[0].sum()
        assert lines[0][f"{prefix}bits_per_byte"] == pytest.approx(nats / math.log(2) / len("red fox\n"), rel=1e-5)


@slow
def test_a_baseline_with_another_prompt_is_scored_in_its_own(evaluate, model_folder, other_folder):
    data = [*rows("chat completion", 2), {"prompt": [user("why")], "completion": [assistant("red " * 60)]}]
    baseline = with_tokenizer(other_folder, tokenizer("today " + CHATML))
    lines, screen = evaluate(model_folder, data, "--baseline", baseline, "--max_length", 50)
    expected = [-plainly(load(baseline), it["prompt"], it["completion"])[0].mean() for it in data[:2]]
    assert column(lines, "baseline_loss") == [*(pytest.approx(it, rel=1e-5) for it in expected), None]
    assert "is scored on the same trained tokens" in screen
    assert "No loss is compared in 1 row" in screen
    assert total("loss", screen)[0] == 2


@slow
def test_a_baseline_without_a_template_gets_the_models(evaluate, model_folder, other_folder):
    data = rows("chat completion", 2)
    lines, screen = evaluate(model_folder, data, "--baseline", with_tokenizer(other_folder, tokenizer(None)))
    expected = [-plainly(load(other_folder), it["prompt"], it["completion"])[0].mean() for it in data]
    assert column(lines, "baseline_loss") == pytest.approx(expected, rel=1e-5)
    assert "baseline has no chat template" in screen


@slow
def test_one_model_is_in_memory_at_a_time(evaluate, train, model_folder, other_folder, monkeypatch):
    judge, loaded, load_model = train("reward", rows("chat pair", 4)), [], ModelSource.load

    def watched(*given):
        assert [it() is None for it in loaded] == [True] * len(loaded)
        model = load_model(*given)
        loaded.append(weakref.ref(model.get_input_embeddings().weight))
        return model

    monkeypatch.setattr(ModelSource, "load", watched)
    gc.collect()
    evaluate(model_folder, rows("messages", 2), "--baseline", other_folder, "--max_new_tokens", 2)
    evaluate(
        model_folder, [{"prompt": "why"}], "--baseline", other_folder, "--reward_funcs", judge, "--max_new_tokens", 2
    )
    assert len(loaded) == 6


@slow
def test_a_nan_stays_in_its_row(evaluate):
    model, tok = tiny_model(), tokenizer()
    model.get_input_embeddings().weight.data[tok("Z")["input_ids"]] = math.nan
    model.save_pretrained("broken"), tok.save_pretrained("broken")
    lines, screen = evaluate("broken", [{"text": it} for it in ("the fox", "the Z runs", "a hill")])
    assert [it["loss"] is None for it in lines] == [False, True, False]
    assert "In 1 row, a figure is not finite" in screen


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("text", ["--generate"], "--generate needs rows with a prompt"),
        ("pair", ["--assistant_only_loss"], "--assistant_only_loss has no effect"),
        ("text", ["--held_out"], "has no run.json"),
        ("text", ["--baseline", "./none"], "--baseline: there is no folder"),
        ("text", ["--output", "eval.jsonl"], "exists, and is no page"),
        ("text", ["--output", "none/page.html"], "none is not a folder"),
        ("text", ["--encoding", "zz"], "not a known text encoding"),
        ("none", [], "it has no rows"),
        ("text", ["--run_dir", "."], "holds no run"),
    ],
)
def test_a_mistake_is_named_before_weights_load(evaluate, model_folder, monkeypatch, kind, flags, message):
    monkeypatch.delattr(ModelSource, "load")
    lines, screen = evaluate(model_folder, [] if kind == "none" else rows(kind, 2), *flags, status=2)
    assert not lines
    assert message in screen


@slow
def test_a_run_that_was_stopped_is_its_last_checkpoint(evaluate, train):
    data = rows("chat completion", 2)
    train("sft", data, "--save_steps", 1, "--learning_rate", 0.01)
    Path("run/model.safetensors").unlink()
    lines, screen = evaluate("run", data)
    expected = [-plainly(load("run/checkpoint-1"), it["prompt"], it["completion"])[0].mean() for it in data]
    assert (column(lines, "loss"), column(lines, "trained_on")) == (pytest.approx(expected, rel=1e-5), [True] * 2)
    assert "its last checkpoint is used" in screen


@slow
def test_rows_with_images(evaluate):
    model, processor = seeing("idefics3")
    model.save_pretrained("seeing"), processor.save_pretrained("seeing")
    data, stored = image_rows("chat completion"), []
    for number, row in enumerate(data):
        stored.append(row | {"images": [f"{number}-{place}.png" for place in range(len(row["images"]))]})
        for image, name in zip(row["images"], stored[-1]["images"], strict=True):
            image.save(name)
    lines, _ = evaluate("seeing", stored)
    expected = [-answer_log_probs(model, processor, it, "completion").mean().item() for it in data]
    assert column(lines, "loss") == pytest.approx(expected, rel=1e-5)


@slow
def test_a_model_is_neither_better_nor_worse_than_itself(evaluate, model_folder):
    _, screen = evaluate(model_folder, rows("chat pair", 20), "--baseline", model_folder)
    assert "compared with itself" in screen
    assert screen.count("no clear difference") == 7


@slow
def test_token_ids_need_no_tokenizer_but_refuse_another(evaluate, model_folder):
    tiny_model().save_pretrained("bare")
    data = token_rows("sft", 3)
    lines, _ = evaluate("bare", data, "--baseline", model_folder)
    model = load(model_folder)[0]
    expected = [model(**{name: torch.tensor([it]) for name, it in row.items()}).loss.item() for row in data]
    assert column(lines, "loss") == column(lines, "baseline_loss") == pytest.approx(expected, rel=1e-5)

    baseline = with_tokenizer(model_folder, tokenizer().train_new_from_iterator(["a b c the"], 300))
    assert "The rows are token ids" in evaluate(model_folder, data, "--baseline", baseline, status=2)[1]
