"""Reward models as rewards, against the plain model and what `RewardTrainer` computed."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from support.judging import attempts, rewards_of, texts_of
from support.processes import values
from support.rewards import classifier, reward_trainer
from support.text import CHATML, assistant, rows, tokenizer
from truestep.errors import CollectError, InputError


def saved(folder, model=None, tok=None):
    (model or classifier()).save_pretrained(folder)
    (tok or tokenizer()).save_pretrained(folder)
    return folder


def plain_ids(made, tok, **arguments):
    for attempt, text in zip(made, texts_of(made), strict=True):
        if isinstance(prompt := attempt.row["prompt"], str):
            yield tok(prompt + text + tok.eos_token).input_ids
        else:
            yield tok.apply_chat_template([*prompt, assistant(text)], return_dict=True, **arguments).input_ids


@torch.no_grad()
def plain(model, made, tok, **arguments):
    return [[model(input_ids=torch.tensor([it])).logits.item()] for it in plain_ids(made, tok, **arguments)]


@pytest.mark.parametrize(("family", "chat"), [("llama", True), ("llama", False), ("bert", True)])
def test_a_loaded_model_gives_its_plain_rewards(family, chat):
    tok = tokenizer("{{ mood }}" + CHATML, adds="<s> $A")
    model, made = classifier(family).train(), attempts(chat=chat)
    made[1] = made[0]
    rewards = rewards_of(model, tok, chat_template_kwargs={"mood": "rain"})
    found = rewards.score(made, 4).rewards
    assert (rewards.functions, rewards.processing_classes, model.training) == ([model], [tok], True)
    np.testing.assert_allclose(found, plain(model.eval(), made, tok, mood="rain"), atol=1e-5)
    assert found[0] == found[1]


@pytest.mark.slow
@pytest.mark.parametrize("chat", [False, True])
def test_rewards_and_names_are_trls(chat, model_folder):
    """Plain text is alike because this tokenizer adds nothing, and its EOS is the pad token."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    made, given = (
        attempts(chat=chat),
        [saved("judge"), partial(lambda number, by, **_: [it * by for it in number], by=2)],
    )
    judged, data = (ours := rewards_of(given)).score(made, 4), [it.row for it in made]
    args = trl.GRPOConfig("out", bf16=False, report_to="none")
    theirs = trl.GRPOTrainer(model_folder, list(given), args, datasets.Dataset.from_list(data))
    ids = [it.completion_ids.tolist() for it in made]
    expected = theirs._calculate_rewards(data, [it["prompt"] for it in data], judged.completions, ids)
    np.testing.assert_allclose(judged.rewards, expected, atol=1e-5)
    assert ours.names == theirs.reward_func_names


def test_a_template_prints_the_date_of_the_models_training():
    made, model = attempts(1, chat=True), classifier()
    saved("judge", model, tokenizer("{{ strftime_now('%Y') }}" + CHATML))
    Path("judge/run.json").write_text('{"settings": {}, "template_date": "1999-01-02"}')
    expected = plain(model, made, tokenizer("1999" + CHATML))
    np.testing.assert_allclose(rewards_of("judge").score(made, 4).rewards, expected, atol=1e-5)


def test_a_pass_that_runs_out_of_memory_is_halved():
    def fail(_, given):
        if given[0].numel() > 70:
            raise torch.OutOfMemoryError

    rewards, made = rewards_of(model := classifier(), tokenizer()), attempts()
    expected = plain(model, made, tokenizer())
    model.get_input_embeddings().register_forward_pre_hook(fail)
    np.testing.assert_allclose(rewards.score(made, 4).rewards, expected, atol=1e-5)


def test_a_prompt_is_read_once():
    rewards, made, tokens = rewards_of(model := classifier(), tokenizer()), attempts(chat=True), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: tokens.append(given[0].numel()))
    rewards.score(made, 4)
    prefixes = {tuple(ids[: end + 1]) for ids in plain_ids(made, tokenizer()) for end in range(len(ids))}
    assert sum(tokens) == len(prefixes)


@pytest.mark.parametrize(
    ("chat", "lora", "bf16"),
    [
        (False, True, False),
        (True, False, False),
        pytest.param(True, False, True, marks=pytest.mark.slow),
        pytest.param(True, True, True, marks=pytest.mark.slow),
    ],
)
def test_a_model_of_ours_gives_the_rewards_that_it_gave_in_training(chat, lora, bf16, model_folder):
    options = {"peft_config": LoraConfig(r=2)} if lora else {}
    data = rows("chat pair" if chat else "pair", 4)
    run = reward_trainer(data, model_folder, max_steps=2, learning_rate=0.05, pad_token="<s>", bf16=bf16, **options)
    run.train()
    run.save_model("judge")
    made = attempts(1, 2, chat=chat)
    chosen, rejected = ([assistant(it)] if chat else it for it in texts_of(made))
    expected = run.predict([{"prompt": made[0].row["prompt"], "chosen": chosen, "rejected": rejected}]).predictions
    rewards = rewards_of("judge/", bf16=bf16)
    assert rewards.names == ["judge"]
    np.testing.assert_allclose(rewards.score(made, 2).rewards.T, expected, atol=1e-6)


@pytest.mark.parametrize("fsdp", [pytest.param(False, marks=pytest.mark.slow), True])
def test_ranks_with_unequal_work_get_the_plain_rewards(fsdp):
    folder, made = saved("judge"), attempts(chat=True)

    def run(_):
        rewards = rewards_of(folder, **{"fsdp": True} if fsdp else {})
        return np.concatenate([rewards.score(it, 4).rewards for it in (made, made[:4])])

    for found in values(2, run):
        np.testing.assert_allclose(found, plain(classifier(), made + made[:4], tokenizer()), atol=1e-5)


def test_a_text_that_does_not_fit_or_a_nan_is_named_with_its_row():
    made, tok = attempts(), tokenizer()
    made[6] = made[6]._replace(completion_ids=np.array(tok("Z" * 600).input_ids))
    with pytest.raises(CollectError, match=r"model 'BertFor\w+' .* do not fit the 512 .* row 2, completion 3 of 4"):
        rewards_of(classifier("bert"), tok).score(made, 4)
    rewards = rewards_of(model := classifier(), tok)
    made[6] = made[6]._replace(completion_ids=made[6].completion_ids[:3])
    model.get_input_embeddings().weight.data[made[6].completion_ids[0]] = torch.nan
    with pytest.raises(CollectError, match=r"returned nan, .* row 2, completion 3 of 4"):
        rewards.score(made, 4)


@pytest.mark.parametrize("lost", ["score.weight", "model.norm.weight"])
def test_a_classifier_whose_files_lack_a_weight_is_refused(lost):
    weights = load_file(path := Path(saved("judge"), "model.safetensors"))
    save_file({"value_head" if name == lost else name: it.clone() for name, it in weights.items()}, path)
    with pytest.raises(InputError, match=f"'judge' .* lack {lost}, so its rewards would be random. .* use value_head"):
        rewards_of("judge")


def test_what_is_no_reward_model_is_refused(model_folder):
    for given, message in [
        (model_folder, "is a LlamaForCausalLM, so its rewards would come from a random head"),
        (saved("three", classifier(num_labels=3)), "num_labels=3"),
        (classifier(), "has no tokenizer"),
        ("./absent", "there is no folder"),
    ]:
        with pytest.raises(InputError, match=message):
            rewards_of(given)
    with pytest.raises(InputError, match=r"one number\. Call it in a reward function"):
        rewards_of("three", model_init_kwargs={"ignore_mismatched_sizes": True})
