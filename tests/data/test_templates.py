import datetime
import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from transformers import AddedToken, AutoModelForCausalLM, AutoTokenizer

from support.data import examples_of, marked, prepared
from support.models import tiny_model
from support.runs import history, trainer
from support.templates import STYLES, styled_tokenizer
from support.text import CHATML, assistant, rows, tokenizer, user
from truestep import InputError
from truestep.cli.main import main
from truestep.tasks.sequences import tokenising

every_style = pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
both_kinds = pytest.mark.parametrize("kind", ["bytes", "pieces"])
DIALOGUE = [
    {"role": "system", "content": "quiet 雨"},
    user("why é"),
    assistant("<think>hill</think>the fox é"),
    user("the fox"),
    assistant("no") | {"weight": 0},
    user("today"),
    assistant("<think>rain</think>yes 雨"),
]


def turns_trained(example, tok):
    """For each trained stretch, the tokens before it and its text."""
    for sequence in example.sequences:
        places = sequence.targets.tolist()
        starts, ends = [it for it in places if it - 1 not in places], [it + 1 for it in places if it + 1 not in places]
        for start, end in zip(starts, ends, strict=True):
            before = sequence.ids[:start].tolist()
            yield before, tok.decode(sequence.ids[:end])[len(tok.decode(before)) :]


def prompt_at_inference(messages, tok):
    return tok.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@every_style
@both_kinds
@pytest.mark.parametrize("has_weight", [True, False])
def test_each_answer_is_trained_once_after_the_prompt_that_it_has_at_inference(style, kind, has_weight):
    tok, messages = styled_tokenizer(style.template, kind), DIALOGUE if has_weight else DIALOGUE[:3] + DIALOGUE[5:]
    expected = [
        (prompt_at_inference(messages[:index], tok), style.before_answer + messages[index]["content"] + style.closing)
        for index in (2, len(messages) - 1)
    ]
    # Enough rows to be past those on which the quick way of rendering is compared with the usual one.
    for example in examples_of(prepared([{"messages": messages}] * 8, tok))[::7]:
        assert sorted(turns_trained(example, tok)) == sorted(expected)


@every_style
@both_kinds
def test_a_pair_is_the_templates_own_tokens_trained_after_the_prompt(style, kind):
    tok, prompt = styled_tokenizer(style.template, kind), [user("why é")]
    [example] = examples_of(prepared([{"q": "why é", "chosen": "yes", "rejected": "the 雨"}], tok, "dpo"))
    for sequence, answer in zip(example.sequences, ["yes", "the 雨"], strict=True):
        assert sequence.ids.tolist() == tok.apply_chat_template([*prompt, assistant(answer)], return_dict=False)
        assert sequence.targets.tolist() == list(range(len(prompt_at_inference(prompt, tok)), len(sequence)))


@every_style
@both_kinds
@pytest.mark.parametrize("is_closed", [True, False])
def test_a_question_that_has_the_markup_is_not_wrapped_again(style, kind, is_closed):
    tok = styled_tokenizer(style.template, kind)
    prompt = tok.apply_chat_template([user("why")], add_generation_prompt=True, tokenize=False)
    answer = style.before_answer + "yes"
    [example] = examples_of(prepared([{"q": prompt, "a": answer + style.closing * is_closed}], tok))
    [(before, trained)] = turns_trained(example, tok)
    assert (tok.decode(before).removeprefix("<s>"), trained) == (prompt.removeprefix("<s>"), answer + style.closing)


def test_text_that_a_byte_level_tokenizer_alters_is_masked_by_offsets():
    tok = tokenizer()
    tok.add_tokens([AddedToken("<|mark|>", lstrip=True)])
    [text] = marked({"q": "why      <|mark|>", "a": "the fox"}, tok)
    assert text.endswith("why<|mark|><|close|>\n<|open|>assistant\n⟦the fox<|close|>⟧\n")


def test_each_rows_own_template_arguments_are_used():
    tok = tokenizer("{{ mood | default('none') }}" + CHATML)
    data = [{"q": "why", "a": "no", "chat_template_kwargs": it} for it in ({"mood": "red"}, None, '{"mood": "quiet"}')]
    texts = [tok.decode(example.sequences[0].ids) for example in examples_of(prepared(data, tok))]
    assert [text.partition("<")[0] for text in texts] == ["red", "none", "quiet"]


def test_a_run_and_its_resumes_see_one_date(monkeypatch):
    class Calendar(datetime.date):
        days = iter([datetime.date(2031, 3, 4), datetime.date(2031, 3, 5)])
        today = staticmethod(lambda: next(Calendar.days))

    def first_line(examples):
        return tok.decode(examples.fetch([0])[0].sequences[0].ids).partition("<")[0]

    monkeypatch.setattr(tokenising, "date", Calendar)
    tok = tokenizer("{% if strftime_now is defined %}{{ strftime_now('%d %b %Y, %%d') }}{% endif %}" + CHATML)
    run = trainer("sft", rows("messages", 2), processing_class=tok, save_strategy="epoch")
    run.train()
    later = run._task.examples([{"q": "a", "a": "b", "chat_template_kwargs": {"x": 1}}], "rows", "eval")
    assert first_line(run._task.train_set) == first_line(later) == "04 Mar 2031, %d"
    assert json.loads(Path("out/run.json").read_text())["template_date"] == "2031-03-04"
    assert first_line(prepared(rows("messages", 2), tok)) == "04 Mar 2031, %d"
    next(Path("out").glob("checkpoint-*")).rename("elsewhere")
    assert first_line(prepared(rows("messages", 2), tok)) == "05 Mar 2031, %d"


def base_folder(family):
    """A model with no template, and no spare row in its embeddings."""
    tok = tokenizer(None)
    tiny_model(family, vocab_size=len(tok)).save_pretrained("base")
    tok.save_pretrained("base")
    Path("chat.jinja").write_text(STYLES["Gemma"].template)
    return len(tok)


@pytest.mark.parametrize("source", ["chat.jinja", "donor"])
def test_a_borrowed_template_brings_its_tokens(source):
    size = base_folder("llama")
    styled_tokenizer(STYLES["Gemma"].template, "pieces").save_pretrained("donor")
    run = trainer("sft", [{"q": "why", "a": "yes"}], "base", processing_class=None, chat_template_path=source)
    run.train()
    run.save_model()
    tok, model = AutoTokenizer.from_pretrained("out"), AutoModelForCausalLM.from_pretrained("out")
    assert (len(tok), model.config.vocab_size, tok.eos_token) == (size + 2, size + 2, "<end_of_turn>")
    assert tok.eos_token_id in model.generation_config.eos_token_id
    expected = tok.apply_chat_template([user("why"), assistant("yes")], return_dict=False)
    assert run._task.train_set.fetch([0])[0].sequences[0].ids.tolist() == expected


@pytest.mark.parametrize("family", ["llama", "qwen3"], ids=["untied", "tied"])
def test_under_lora_the_new_rows_are_trained_and_survive_a_merge(family):
    size = base_folder(family)
    options = {"processing_class": None, "chat_template_path": "chat.jinja", "peft_config": LoraConfig(r=2)}
    run = trainer("sft", rows("messages", 4), "base", **options)
    first = trainer("sft", rows("messages", 4), "base", **options | {"peft_config": None}).model
    run.train()
    run.save_model()
    assert main(["merge", "--model", "out", "--output_dir", "merged"]) == 0
    merged, ids = AutoModelForCausalLM.from_pretrained("merged"), torch.tensor([[size, 5, size + 1, 6]])
    for end in ("get_input_embeddings", "get_output_embeddings"):
        moved = (getattr(merged, end)().weight != getattr(first, end)().weight).any(dim=1)
        assert moved.nonzero().flatten().tolist() == [size, size + 1]
    assert torch.allclose(merged(ids).logits, run.model(ids).logits, atol=1e-4)


def test_an_adapter_that_holds_whole_embeddings_loads_onto_its_smaller_base():
    size = base_folder("llama")
    config = LoraConfig(r=2, modules_to_save=["embed_tokens", "lm_head"])
    tok = tokenizer(None)
    for _ in range(2):  # the second trainer gets a tokenizer that has the tokens already
        run = trainer(
            "sft",
            rows("messages", 2),
            "base",
            processing_class=tok,
            chat_template_path="chat.jinja",
            peft_config=config,
        )
    run.save_model()
    assert main(["merge", "--model", "out", "--output_dir", "merged"]) == 0
    assert AutoModelForCausalLM.from_pretrained("merged").config.vocab_size == size + 2


@pytest.mark.parametrize("options", [{}, {"ref_model": "base"}, {"peft_config": LoraConfig(r=2)}], ids=range(3))
def test_the_reference_grows_as_the_policy_does(options):
    base_folder("llama")
    options |= {"processing_class": None, "chat_template_path": "chat.jinja", "per_device_train_batch_size": 2}
    run = trainer("dpo", rows("chat pair", 4), "base", precompute_ref_log_probs=False, **options)
    run.train()
    assert history(run, "rewards/chosen")[0] == pytest.approx(0, abs=1e-5)
    assert history(run, "rewards/chosen")[1] != pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(("name", "message"), [("no.jinja", "cannot be read"), ("base", "no chat template either")])
def test_a_template_that_is_not_there_is_refused(name, message):
    base_folder("llama")
    with pytest.raises(InputError, match=f"chat_template_path: .*{message}"):
        trainer("sft", rows("messages", 1), chat_template_path=name)
