"""Whole runs on rows with images: commands, saving, resuming, adapters, processes and a user's own code."""

import copy
import itertools
import json
import random
import runpy
import shutil
from pathlib import Path

import datasets
import pytest
import torch
import transformers as hf
from peft import LoraConfig, PeftModel
from torch.utils.data import DataLoader

import truestep
from support.images import answer_log_probs, image_rows, loss_and_gradient, moved, picture, seeing, template
from support.oracle import flat_weights, gap
from support.processes import values
from support.runs import NO_CHECKPOINTING, PLAIN, GradientWatcher, first_step, history, trainer
from support.text import rows, tokenizer
from truestep import InputError
from truestep.cli.main import main
from truestep.data.images import Picture

slow = pytest.mark.slow
KINDS = {"sft": "chat completion", "dpo": "chat pair"}
RELEASED = Path(__file__).parent / "release-a3fdd54"


class WithOwnLoss(truestep.DPOTrainer):
    def compute_loss(self, model, inputs, **options):
        return super().compute_loss(model, inputs, **options)


def stored(objective, family="llava"):
    """Write a model to `base`, and rows with their images to `data`."""
    for it in seeing(family):
        it.save_pretrained("base")
    Path("data").mkdir()
    with open("data/rows.jsonl", "w") as file:
        for number, row in enumerate(data := image_rows(KINDS[objective])):
            names = [f"{number}-{place}.png" for place in range(len(row["images"]))]
            for image, name in zip(row["images"], names, strict=True):
                image.save(f"data/{name}")
            print(json.dumps(row | {"images": names}), file=file)
    return data


def on_files(objective, **options):
    return trainer(objective, "data/rows.jsonl", "base", **{"processing_class": None} | options)


@pytest.mark.parametrize("objective", ["sft", pytest.param("dpo", marks=slow)])
def test_the_commands(objective, capsys):
    data = stored(objective, "idefics3")
    flags = ["--model", "base", "--data", "data/rows.jsonl", "--bf16", "false", "--learning_rate", "0.01"]
    assert main(["inspect", *flags]) == 0
    assert main(["verify", objective, *flags]) == 0
    assert capsys.readouterr().out.count("same") == 3
    assert main([objective, *flags, "--output_dir", "out", "--eval_fraction", "0.2"]) == 0
    saved = hf.AutoModelForImageTextToText.from_pretrained("out"), hf.AutoProcessor.from_pretrained("out")
    side = "completion" if objective == "sft" else "chosen"
    assert not torch.allclose(*(answer_log_probs(*it, data[0], side) for it in (saved, seeing("idefics3"))))


@pytest.mark.parametrize("objective", [pytest.param("sft", marks=slow), "dpo"])
def test_resuming_is_exact_and_notices_a_changed_image(objective):
    stored(objective)
    options = {"per_device_train_batch_size": 2, "save_strategy": "steps", "save_steps": 1}
    (whole := on_files(objective, **options)).train()
    (resumed := on_files(objective, **options)).train("out/checkpoint-1")
    assert torch.equal(flat_weights(resumed.model), flat_weights(whole.model))
    picture(9).save("data/4-0.png")
    with pytest.raises(InputError, match="The data has changed since"):
        on_files(objective, **options).train("out/checkpoint-1")


def test_a_run_that_began_with_a_collator_resumes_with_it():
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    (run := runpy.run_path("write.py")["trainer"]()).train("run/checkpoint-2")
    assert history(run) == pytest.approx(list(map(float, Path("losses.txt").read_text().split())), rel=1e-5)


class Augmented(torch.utils.data.Dataset):
    def __init__(self, kind, draw):
        self.row, self.draw = rows(kind, 1)[0], draw

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return [self.row | {"images": [picture(self.draw())]}][index]


@pytest.mark.parametrize("way", ["transform", pytest.param("own generator", marks=slow)])
def test_sft_draws_a_random_transform_in_every_epoch(way):
    def augment(batch):
        return batch | {"images": [[picture(random.randrange(10**6))] for _ in batch["prompt"]]}

    data = datasets.Dataset.from_list(rows(KINDS["sft"], 1)).with_transform(augment)
    data = data if way == "transform" else Augmented(KINDS["sft"], itertools.count().__next__)
    model, processor = seeing()
    (run := trainer("sft", data, model, processing_class=processor, max_steps=3, learning_rate=0)).train()
    assert len(set(history(run))) == 3


@slow
@pytest.mark.parametrize(("objective", "options"), [("dpo", {}), ("sft", {"layout": "tree"})])
def test_a_transform_that_is_drawn_once_is_warned_of(objective, options, said):
    (model, processor), data = seeing(), Augmented(KINDS[objective], lambda: random.randrange(10**6))
    trainer(objective, data, model, processing_class=processor, max_steps=2, **options)
    assert "its transform is random, but the rows are tokenised once" in said()


@pytest.mark.parametrize(
    ("objective", "family", "context"),
    [
        ("dpo", "idefics3", "fork"),
        pytest.param("sft", "qwen2_vl", "fork", marks=slow),
        pytest.param("sft", "gemma3", "spawn", marks=slow),
    ],
)
def test_workers_decode_the_images_and_change_no_step(objective, family, context, monkeypatch, said):
    def weights(**more):
        model, processor = seeing(family)
        options = {"per_device_train_batch_size": 3, "overwrite_output_dir": True, **more}
        run = trainer(objective, image_rows(KINDS[objective]), model, processing_class=processor, **options)
        run.add_callback(type("Begins", (hf.TrainerCallback,), {"on_step_begin": lambda *_, **__: steps.append(0)}))
        run.train()
        return flat_weights(run.model)

    steps, decoded, own = [], [], Picture.pixels
    monkeypatch.setattr(Picture, "pixels", lambda it: decoded.extend(steps) or own(it))
    found = weights(dataloader_num_workers=1, dataloader_multiprocessing_context=context)
    assert not decoded  # in this process, since step 1
    assert "has no effect" not in said()
    assert torch.equal(found, weights())
    assert decoded


@slow
def test_padded_rows_refuse_an_images_token_in_a_row_without_one():
    data, (model, processor) = image_rows(KINDS["sft"])[:2], seeing()
    data[1] = data[1] | {"prompt": [{"role": "user", "content": "why <image>"}], "images": []}
    with pytest.raises(InputError, match="a row without images has <image>"):
        trainer("sft", data, model, processing_class=processor).predict(data)


@slow
@pytest.mark.parametrize("workers", [0, 1])
def test_an_image_that_changes_during_a_run_names_its_row(workers):
    stored("sft")
    run = on_files("sft", dataloader_num_workers=workers)
    picture(9).save("data/3-1.png")
    with pytest.raises(InputError, match=r"row 4 \(line 4\): the image .*3-1.png has changed since the rows were read"):
        run.train()


@slow
@pytest.mark.parametrize(("objective", "bf16"), [("sft", False), ("dpo", True)])
def test_an_adapter_is_saved_with_the_processor_and_merged(objective, bf16, said):
    data, side = stored(objective, "idefics3"), "completion" if objective == "sft" else "chosen"
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    (run := on_files(objective, peft_config=config, bf16=bf16, freeze_vision_tower=bf16)).train()
    run.save_model()
    assert "with images: tree." in said()
    assert any("vision_model" in name for name, it in run.model.named_parameters() if it.requires_grad) != bf16
    assert main(["merge", "--model", "out", "--output_dir", "merged"]) == 0
    load = hf.AutoModelForImageTextToText.from_pretrained
    with torch.autocast("cpu", enabled=bf16):
        expected = answer_log_probs(run.model.eval(), run.processing_class, data[3], side)
    for model, folder in ((PeftModel.from_pretrained(load("base"), "out"), "out"), (load("merged"), "merged")):
        found = answer_log_probs(model, hf.AutoProcessor.from_pretrained(folder), data[3], side)
        assert gap(found, expected.float()) < (2e-2 if bf16 else 1e-5)


@slow
@pytest.mark.parametrize(
    ("objective", "family", "options"),
    [
        ("sft", "llava", {}),
        ("dpo", "idefics3", {"fsdp": True}),
        ("sft", "idefics3", {"fsdp": True, "freeze_vision_tower": True}),
    ],
)
def test_two_processes_of_which_one_has_no_image(objective, family, options):
    """The steps have one image, none, and one row."""
    data = [row | {"images": [picture(n)] * (n in (0, 4))} for n, row in enumerate(rows(KINDS[objective], 5))]

    def weights(_, **more):
        model, processor = seeing(family)
        run = trainer(objective, data, model, processing_class=processor, global_batch_size=2, **options | more)
        before = flat_weights(run.model)
        run.train()
        return flat_weights(run.model) - before

    found = values(2, weights)[0]
    assert gap(found, weights(0, fsdp=False, overwrite_output_dir=True)) < 1e-4  # the weights' own rounding


@slow
@pytest.mark.parametrize("more", [{}, {"subclass": WithOwnLoss}], ids=["tree", "padded"])
def test_a_stream_whose_first_image_comes_late(monkeypatch, more):
    monkeypatch.setattr("truestep.tasks.sequences.tokenising._STREAMED_EXAMPLES_CHECKED", 1)
    monkeypatch.setattr("truestep.tasks.sequences.tokenising._STREAMED_ROWS_SEARCHED", 1)
    data, (model, processor) = image_rows("chat pair")[::-1][2:], seeing()

    def weights(dataset, **more):
        options = {"max_steps": 3, "per_device_train_batch_size": 1, "overwrite_output_dir": True}
        (run := trainer("dpo", dataset, copy.deepcopy(model), processing_class=processor, **options | more)).train()
        return flat_weights(run.model)

    assert gap(weights(datasets.Dataset.from_list(data).to_iterable_dataset(), **more), weights(data)) < 1e-6


@slow
@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_evaluation_is_the_same_on_padded_rows_for_compute_metrics(objective):
    data, (model, processor) = image_rows(KINDS[objective]), seeing("gemma3")
    reference = {"ref_model": moved(model)} if objective == "dpo" else {}
    expected = loss_and_gradient(model, processor, data, reference.get("ref_model"))[0]
    for compute_metrics in (None, lambda it: {"rows": len(it.label_ids)}):
        options = {"compute_metrics": compute_metrics, "per_device_eval_batch_size": 2, **reference}
        run = trainer(objective, rows(KINDS[objective], 2), model, processing_class=processor, **options)
        assert run.evaluate(data)["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert run.predict(data).metrics["test_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("way", ["given", pytest.param("assigned", marks=slow), pytest.param("loader", marks=slow)])
def test_a_users_collator_or_loader_gets_the_rows_as_they_are(way):
    data, (model, processor), seen = image_rows("chat completion"), seeing(), []
    usual = trainer("sft", data, model, processing_class=processor).data_collator

    def collate(some):
        seen.extend(some)
        return usual(some)

    class WithLoader(truestep.SFTTrainer):
        def get_train_dataloader(self):
            return DataLoader(self.train_dataset, batch_size=5, collate_fn=collate)

    options = {"data_collator": collate} if way == "given" else {"subclass": WithLoader} if way == "loader" else {}
    expected, watcher = loss_and_gradient(model, processor, data)[1], GradientWatcher()
    run = trainer("sft", data, model, processing_class=processor, callbacks=[watcher], **options)
    if way == "assigned":
        run.data_collator = collate
    run.train()
    assert gap(watcher.gradients[0], expected) < 1e-5
    assert seen
    assert all(row in data for row in seen)


@slow
def test_a_model_that_attends_across_to_its_images_keeps_the_collator():
    tok = tokenizer()
    tok.add_special_tokens({"additional_special_tokens": ["<|image|>", "<|python_tag|>"]})
    images = hf.MllamaImageProcessorPil(size={"height": 8, "width": 8}, max_image_tiles=1)
    processor = hf.MllamaProcessor(images, tok, chat_template="<s>" + template("<|image|>"))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    tower = sizes | {"attention_heads": 2, "num_global_layers": 1, "image_size": 8, "patch_size": 4, "max_num_tiles": 1}
    tower |= {"intermediate_layers_indices": [0], "vision_output_dim": 32, "supported_aspect_ratios": [[1, 1]]}
    text = sizes | {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "cross_attention_layers": [1],
        "pad_token_id": 1,
    }
    config = hf.MllamaConfig(
        vision_config=tower, text_config=text | {"vocab_size": len(tok)}, image_token_index=processor.image_token_id
    )
    model, data = hf.MllamaForConditionalGeneration(config), image_rows("chat completion")[:2]
    _, _, forwards = first_step("sft", data, model, processing_class=processor)
    assert all("cross_attention_mask" in it for it in forwards.calls[-1:])
    with pytest.raises(InputError, match=r"has images, and MllamaProcessor .* Only SFTTrainer trains on those"):
        trainer("dpo", image_rows("chat pair"), model, processing_class=processor)


@slow
def test_dpo_equals_trl():
    import trl

    data, (model, processor) = (
        datasets.Dataset.from_list(image_rows("chat pair")[:2] + image_rows("chat pair")[3:]),
        seeing("idefics3"),
    )
    loss, gradient, _ = first_step("dpo", data, model, processing_class=processor, ref_model=moved(model))
    args = trl.DPOConfig("theirs", **PLAIN | NO_CHECKPOINTING, per_device_train_batch_size=4, report_to="none")
    theirs = trl.DPOTrainer(
        model,
        moved(model),
        args,
        train_dataset=data,
        processing_class=processor,
        callbacks=[watcher := GradientWatcher()],
    )
    theirs.train()
    assert loss == pytest.approx(history(theirs)[0], rel=1e-5)
    assert gap(gradient, watcher.gradients[0]) < 1e-5


@pytest.mark.parametrize("method", ["KTO", "Reward", "Distillation", "ORPO"])
def test_other_methods_refuse_images(method, model_folder):
    data = [
        row | {"images": [picture(0)] * (n == 1)}
        for n, row in enumerate(rows(KINDS["sft" if method == "Distillation" else "dpo"], 2))
    ]
    model, processor = seeing()
    options = {"model": model, "processing_class": processor} if method == "ORPO" else {"model": model_folder}
    options |= {"teacher_model": model_folder} if method == "Distillation" else {}
    with pytest.raises(InputError, match=r"row 2 \(index 1\).* has an image. Only SFT and DPO train on images"):
        getattr(truestep, f"{method}Trainer")(
            args=getattr(truestep, f"{method}Config")("out"), train_dataset=data, **options
        )
