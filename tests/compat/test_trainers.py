import copy
import json
import logging
import re
from pathlib import Path

import bitsandbytes
import numpy as np
import pytest
import torch
import transformers as hf
from peft import LoraConfig
from PIL import Image
from torch.nn import functional

import truestep
from support import oracle
from support.models import tiny_model
from support.oracle import flat_gradient, flat_weights, gap
from support.peers import built, on_both
from support.runs import PLAIN, StopAt, first_step, history, trainer
from support.tasks import pad, task
from support.text import rows, token_rows, tokenizer
from truestep import DPOTrainer, InputError, Seq2SeqTrainer, SFTConfig, SFTTrainer, Trainer, TrainingArguments
from truestep.models import precision

RAW = {"dataset_kwargs": {"skip_prepare_dataset": True}}


def test_what_a_script_calls_after_training(capsys):
    run = trainer("sft", rows("text", 4), eval_dataset=rows("text", 2), max_steps=5)
    run.add_callback(StopAt(1))
    run.add_callback(StopAt(2))
    assert run.pop_callback(StopAt).step == 1
    run.remove_callback(hf.PrinterCallback)
    results = {"train": run.train().metrics, "final": run.evaluate(metric_key_prefix="final") | {"n": np.int64(2)}}
    for split, metrics in results.items():
        run.log_metrics(split, metrics)
        run.save_metrics(split, metrics)
    run.save_state()
    assert re.search(rf"final_loss +{results['final']['final_loss']:.6g}\n", capsys.readouterr().out)
    assert json.loads(Path("out/train_results.json").read_text()) == results["train"]
    assert json.loads(Path("out/all_results.json").read_text()) == results["train"] | results["final"]
    assert hf.TrainerState.load_from_json("out/trainer_state.json").global_step == 2
    assert run.accelerator.unwrap_model(run.model) is run.model is run.model_wrapped
    assert (run.control.should_training_stop, run.deepspeed) == (True, None)
    assert run.get_num_trainable_parameters() == run.model.num_parameters()
    assert (run.is_world_process_zero(), run.is_fsdp_enabled) == (True, False)
    with pytest.raises(AttributeError, match="`accelerator` has no 'save_state'"):
        run.accelerator.save_state()


def test_an_override_that_is_never_called_is_refused_before_training_but_a_subclasss_own_method_is_not(said):
    mine = type("Mine", (SFTTrainer,), dict.fromkeys(["_wrap_model", "tokenize_row"], print))
    with pytest.raises(InputError, match=r"(?s)overrides tokenize_row.*Instead, override.*overrides _wrap_model"):
        mine("never-reached")

    class Pairwise(Trainer):
        def concatenated_forward(self, model, inputs):
            return model(**inputs)["loss"]

        def compute_loss(self, model, inputs, **_):
            return self.concatenated_forward(model, inputs)

    assert built(Pairwise).train().global_step == 1
    run = built(Trainer)
    run._validate_args = run.label_smoother = run.accelerator.clip_grad_norm_ = print
    assert run.train().global_step == 1
    assert "replaces _validate_args, label_smoother, accelerator.clip_grad_norm_, which truestep does not" in said()
    run._run_epoch = print
    with pytest.raises(InputError, match="overrides _run_epoch"):
        run.train()


@on_both
@pytest.mark.parametrize("restores", [True, False])
def test_a_callback_gets_its_arguments_back_if_the_setting_says_so(library, restores, said):
    options = {"eval_dataset": task("plain module").rows, "eval_strategy": "steps", "metric_for_best_model": "loss"}
    options |= {"save_strategy": "steps", "save_steps": 1, "restore_callback_states_from_checkpoint": restores}
    built(library.Trainer, callbacks=[hf.EarlyStoppingCallback(5, 0.2)], **options).train()
    resumed = built(library.Trainer, callbacks=[hf.EarlyStoppingCallback()], max_steps=2, **options)
    resumed.train(True)
    callback = resumed.pop_callback(hf.EarlyStoppingCallback)
    assert (callback.early_stopping_patience, callback.early_stopping_threshold) == ((5, 0.2) if restores else (1, 0))
    assert ("keeps the early_stopping_patience" in said()) == (library is truestep and not restores)


def test_the_last_row_has_the_metrics_of_the_steps_that_no_row_had():
    data = rows("pair", 5)
    short, each = (trainer("dpo", data, per_device_train_batch_size=1, logging_steps=it) for it in (3, 1))
    metrics, _ = short.train().metrics, each.train()
    margins = history(each, "rewards/margins")
    assert len(margins) == 5
    assert history(short, "rewards/margins") == pytest.approx([np.mean(margins[:3]), np.mean(margins[3:])], abs=1e-7)
    assert short.state.log_history[-1] == metrics | {"step": 5}
    assert metrics["total_flos"] == 6 * short.model.num_parameters(exclude_embeddings=True) * metrics["num_tokens"]


@on_both
@pytest.mark.filterwarnings("ignore:Label smoothing")
def test_a_multi_label_model_trains_without_smoothing(library, said):
    def multi_label():
        (example := task("sequence classification")).model.config.problem_type = "multi_label_classification"
        return example.model, [row | {"labels": [1.0, 0.0, float(row["labels"] > 0)]} for row in example.rows]

    (model, data), (plain, _) = multi_label(), multi_label()
    run = built(library.Trainer, model=model, train_dataset=data, label_smoothing_factor=0.1)
    assert run.train().training_loss == pytest.approx(plain(**pad(data)).loss.item(), rel=1e-6)
    assert run.label_smoother is None
    assert said().count("label_smoothing_factor has no effect") == (library is truestep)


@on_both
def test_label_names_may_be_assigned(library):
    run = built(library.Trainer)
    assert run.label_names == ["labels"]
    run.label_names = ["labels", "attention_mask"]
    assert len(run.predict(run.train_dataset).label_ids) == 2


def test_older_arguments_of_a_trainer_mean_what_the_newer_do():
    data, tok = [{"body": row["text"]} for row in rows("text", 4)], tokenizer()
    general = TrainingArguments("out", **PLAIN)
    older = SFTTrainer(tiny_model(), general, None, data, tokenizer=tok, max_seq_length=4, dataset_text_field="body")
    newer = trainer("sft", data, max_length=4, dataset_text_field="body")
    assert older.train().training_loss == newer.train().training_loss
    assert older.tokenizer is older.processing_class is Trainer(tiny_model(), tokenizer=tok).processing_class is tok
    dpo = DPOTrainer(tiny_model(), args=general, beta=0.3, max_prompt_length=5)
    assert (dpo.args.beta, dpo.args.max_prompt_length, dpo.args.learning_rate) == (0.3, 5, 0.1)
    with pytest.raises(InputError, match="label_smoothing_factor is not supported"):
        DPOTrainer(tiny_model(), args=TrainingArguments(label_smoothing_factor=0.1))
    with pytest.raises(InputError, match="tokenizer is the older name of processing_class"):
        SFTTrainer(tiny_model(), tokenizer=tok, processing_class=tok)


def test_max_prompt_length_keeps_the_end_of_a_prompt(said):
    model, pairs = tiny_model(), token_rows("dpo", 4)
    cut = [row | {"prompt_ids": row["prompt_ids"][-6:]} for row in pairs]
    _, gradient, _ = first_step("dpo", pairs, model, max_prompt_length=6)
    assert gap(gradient, oracle.loss_and_gradient(model, cut, model)[1]) < 1e-5
    count = sum(len(row["prompt_ids"]) > 6 for row in pairs)
    assert f"In {count} rows, the prompt is cut" in said()


def bart(kind):
    sizes = dict.fromkeys(["encoder_layers", "decoder_layers"], 1) | {"vocab_size": 60, "d_model": 16, "dropout": 0.0}
    sizes |= dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 16) | {"init_std": 0.2}
    torch.manual_seed(0)
    return kind(hf.BartConfig(**sizes))


def test_seq2seq_trainer_generates_as_asked_and_saves_its_generation_config(said):
    model, data = bart(hf.BartForConditionalGeneration), [{"input_ids": [5, 6, n], "labels": [n, 2]} for n in (7, 8)]
    wanted = hf.GenerationConfig(decoder_start_token_id=2, pad_token_id=1, no_repeat_ngram_size=1)
    args = truestep.Seq2SeqTrainingArguments("out", generation_config=wanted, sortish_sampler=True)
    seen = []
    run = Seq2SeqTrainer(model, args, eval_dataset=data, compute_metrics=lambda it: seen.append(it.predictions) or {})
    assert "eval_loss" in run.evaluate(max_length=5, num_beams=2)
    assert "max_length, num_beams has no effect" in said()
    args.predict_with_generate = True
    assert "final_loss" in run.evaluate(metric_key_prefix="final", max_length=5, num_beams=2)
    ids = torch.tensor([row["input_ids"] for row in data])
    assert seen[1].tolist() == model.eval().generate(ids, wanted, max_length=5, num_beams=2).tolist()
    run.save_model()
    again = Trainer(bart(hf.BartForConditionalGeneration), TrainingArguments(generation_config="out"))
    assert again.model.generation_config.no_repeat_ngram_size == 1


def test_smoothing_does_not_shift_the_labels_of_a_decoder_that_takes_them_shifted():
    model = bart(hf.BartForCausalLM)
    data = [{"input_ids": [5, 6, n], "labels": [6, n, 2 if n > 7 else -100]} for n in (7, 8, 9)]
    _, gradient, _ = first_step(
        "any", data, model, label_smoothing_factor=0.1, global_batch_size=3, per_device_train_batch_size=1
    )
    ids, labels = (torch.tensor([row[key] for row in data]) for key in ("input_ids", "labels"))
    functional.cross_entropy(model(ids).logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1).backward()
    assert gap(gradient, flat_gradient(model)) < 1e-5


def eight_bit(model):
    head = [model.lm_head.weight]
    rest = [weight for weight in model.parameters() if weight is not head[0]]
    options = {"lr": 0.01, "weight_decay": 0}
    return [bitsandbytes.optim.AdamW8bit(head, **options), bitsandbytes.optim.AdamW32bit(rest, **options)]


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize(
    ("optim", "plain"),
    [
        ("adafactor", lambda it: [hf.Adafactor(it.parameters(), 0.01, scale_parameter=False, relative_step=False)]),
        ("adamw_8bit", eight_bit),  # of a tiny model, only the head and the embeddings are large enough for 8 bits
        ("paged_adamw_8bit", eight_bit),
        ("paged_adamw_32bit", lambda it: [torch.optim.AdamW(it.parameters(), 0.01, weight_decay=0)]),
    ],
)
def test_an_optimizer_is_the_librarys_and_resumes_exactly(optim, plain):
    class Mirror(hf.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            for theirs, ours in zip(mirrored.parameters(), model.parameters(), strict=True):
                theirs.grad = ours.grad.clone()
            for optimizer in optimizers:
                optimizer.step()

    optimizers, data = plain(mirrored := tiny_model()), token_rows("sft", 4)
    settings = {"optim": optim, "learning_rate": 0.01, "max_steps": 3, "save_strategy": "steps", "save_steps": 2}
    whole = trainer("sft", data, callbacks=[Mirror], **settings)
    whole.train()
    first = flat_weights(tiny_model())
    assert gap(flat_weights(whole.model) - first, flat_weights(mirrored) - first) < 1e-5
    resumed = trainer("sft", data, **settings)
    resumed.train("out/checkpoint-2")
    assert torch.equal(flat_weights(resumed.model), flat_weights(whole.model))
    with pytest.raises(InputError, match="The checkpoint's optimizer is"):
        trainer("sft", data, **settings | {"optim": "adamw_torch"}).train("out/checkpoint-2")


@pytest.mark.parametrize(
    ("objective", "options"), [("sft", {}), ("sft", {"layout": "padded"}), ("dpo", {}), ("any", {})]
)
def test_neftune_noise_follows_each_sequences_own_length_and_only_in_training(objective, options):
    # Each length has a token of its own, by which its embeddings are known however they are laid out.
    lengths, model, noises = {10: 9, 11: 65}, tiny_model(), {10: [], 11: []}
    data = [{"input_ids": [token] * count, "labels": [token] * count} for token, count in lengths.items()]
    if objective == "dpo":
        data = [{"prompt_ids": it["labels"][1:], "chosen_ids": [5], "rejected_ids": [6]} for it in data]
    if objective == "any":
        options = {"data_collator": hf.DataCollatorForSeq2Seq(tokenizer())}
    run = trainer(objective, data, model, neftune_noise_alpha=5, learning_rate=0, eval_dataset=data, **options)
    before = run.evaluate()["eval_loss"]

    seen = []
    model.register_forward_pre_hook(lambda _, __, named: seen.append(named["input_ids"]), with_kwargs=True)

    def watch(_, positional):
        for token, found in noises.items() if model.training else ():
            found.append((positional[0] - model.get_input_embeddings().weight[token])[seen[-1] == token].detach())

    model.model.layers[0].input_layernorm.register_forward_pre_hook(watch)
    run.train()
    for token, count in lengths.items():
        read = count if objective == "any" else count - 1  # the last token is only predicted
        noise, bound = torch.cat(noises[token]), 5 / (read * 32) ** 0.5
        assert 0.97 * bound < noise.abs().max() <= bound + 1e-6
    assert run.evaluate()["eval_loss"] == before
    assert not model.get_input_embeddings()._forward_hooks


def test_tf32_is_set_where_a_gpu_has_it_and_named_elsewhere(said, monkeypatch):
    trainer("sft", None, tf32=True)
    assert "tf32 has no effect" in said()
    assert not torch.backends.cuda.matmul.allow_tf32
    monkeypatch.setattr(precision, "choose_device", lambda **_: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    try:
        precision.choose_precision(TrainingArguments(tf32=True))
        assert torch.backends.cuda.matmul.allow_tf32
        assert precision.is_coarse(tiny_model())
    finally:
        precision.choose_precision(TrainingArguments(tf32=False))
        torch.backends.cudnn.allow_tf32 = True
    assert not precision.is_coarse(tiny_model())


def test_log_level_quietens_truestep(said):
    logger = logging.getLogger("truestep")
    try:
        trainer("sft", rows("text", 2), log_level="error", eval_steps=3).train()
    finally:
        logger.setLevel(logging.INFO)
    assert said() == ""


def test_a_device_map_over_several_devices_is_refused_before_loading(model_folder):
    with pytest.raises(InputError, match="device_map spreads the model"):
        trainer("sft", None, model_folder, model_init_kwargs={"device_map": {"model": "cpu", "lm_head": "disk"}})
    options = {"dtype": "float32", "torch_dtype": "bfloat16", "device_map": "cpu", "revision": None}
    assert trainer("sft", None, model_folder, model_init_kwargs=options).model.dtype == torch.bfloat16


@pytest.fixture
def llava():
    tok = tokenizer()
    tok.add_special_tokens({"additional_special_tokens": ["<image>"]})
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    processor = hf.LlavaProcessor(images, tok, 4, "default", num_additional_image_tokens=1)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**sizes, image_size=8, patch_size=4),
        text_config=tiny_model(vocab_size=len(tok)).config,
        image_token_id=tok.convert_tokens_to_ids("<image>"),
    )
    hf.LlavaForConditionalGeneration(config).save_pretrained("llava")
    processor.save_pretrained("llava")

    def collate(batch):
        pictures = [picture for row in batch for picture in row["images"]]
        texts = ["<image>" * len(row["images"]) + row["text"] for row in batch]
        inputs = processor(images=pictures or None, text=texts, padding=True, return_tensors="pt")
        is_trained = inputs["attention_mask"].bool() & (inputs["input_ids"] != config.image_token_id)
        return dict(inputs) | {"labels": inputs["input_ids"].where(is_trained, -100)}

    pixels = np.random.default_rng(0).integers(0, 255, (3, 8, 8, 3), dtype=np.uint8)
    counts = zip(rows("text", 5), [1, 2, 0, 1, 3], strict=True)
    return collate, [row | {"images": [Image.fromarray(it) for it in pixels[:count]]} for row, count in counts]


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_a_vision_language_model_takes_the_plain_step_on_its_collators_rows(llava, batch_size):
    (collate, data), model = llava, hf.AutoModelForImageTextToText.from_pretrained("llava")
    settings = {"global_batch_size": 5, "per_device_train_batch_size": batch_size}
    loss, gradient, _ = first_step("sft", data, model, data_collator=collate, **RAW, **settings)
    plain, losses = copy.deepcopy(model), []
    for inputs in (collate([row]) for row in data):
        labels = inputs.pop("labels")[0, 1:]
        losses.append(functional.cross_entropy(plain(**inputs).logits[0, :-1], labels, reduction="none")[labels >= 0])
    (expected := torch.cat(losses).mean()).backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert gap(gradient, flat_gradient(plain)) < 1e-5


def test_a_vision_language_model_by_name_is_saved_with_its_processor(llava):
    (collate, data), adapter = llava, LoraConfig(target_modules=["q_proj"])
    args = SFTConfig(
        "out", **PLAIN | {"save_strategy": "steps", "eval_strategy": "epoch"}, **RAW, dataset_text_field=""
    )
    run = SFTTrainer("llava", args, collate, data, data, peft_config=adapter)
    run.train()
    run.save_model()
    assert type(hf.AutoProcessor.from_pretrained("out")) is hf.LlavaProcessor
    again = SFTTrainer("out", args, collate, eval_dataset=data)
    assert again.evaluate()["eval_loss"] == pytest.approx(history(run, "eval_loss")[0], rel=1e-6)
    loaded = SFTTrainer(hf.AutoModelForImageTextToText.from_pretrained("llava"), train_dataset=data)
    assert type(loaded.processing_class) is hf.LlavaProcessor


def test_with_skip_prepare_dataset_tokenised_rows_are_not_cut():
    model, data = tiny_model(), token_rows("sft", 3)
    expected = oracle.loss_and_gradient(model, data)[1]
    assert gap(first_step("sft", data, model, max_length=4, **RAW)[1], expected) < 1e-5
    with_text, collator = [row | {"note": "x"} for row in data], hf.DataCollatorForSeq2Seq(tokenizer())
    assert gap(first_step("sft", with_text, model, data_collator=collator, max_length=4, **RAW)[1], expected) < 1e-5
    with pytest.raises(InputError, match="packing has no effect with skip_prepare_dataset"):
        SFTConfig(packing=True, **RAW)
