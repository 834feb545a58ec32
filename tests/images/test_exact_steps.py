"""A step on rows with images is the plain one, in each family and layout."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from support.images import TowerWatcher, image_rows, loss_and_gradient, moved, picture, seeing
from support.oracle import gap
from support.runs import first_step, trainer
from truestep import InputError

slow = pytest.mark.slow
KINDS = {"sft": "chat completion", "dpo": "chat pair"}


def assert_is_the_plain_step(objective, model, processor, data, score=None, **options):
    reference = moved(model) if objective == "dpo" else None
    expected = loss_and_gradient(model, processor, data, reference, **({"score": score} if score else {}))
    options |= {"ref_model": reference} if reference else {}
    loss, gradient, _ = first_step(objective, data, model, processing_class=processor, **options)
    assert loss == pytest.approx(expected[0], rel=1e-5)
    assert gap(gradient, expected[1]) < 1e-5


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("idefics3", "tree"),
        ("qwen3_vl", "tree"),
        ("gemma3", "padded (not tree, as an image's tokens see those that follow them)"),
        pytest.param("llava", "tree", marks=slow),
        pytest.param("qwen2_vl", "tree", marks=slow),
        pytest.param("qwen2_5_vl", "tree", marks=slow),
        pytest.param("qwen3_5", "tree", marks=slow),
    ],
)
def test_each_family_in_its_fastest_layout(family, layout, said):
    assert_is_the_plain_step("dpo", *seeing(family), image_rows("chat pair"))
    assert f"Layout of the model with images: {layout}." in said()


def test_tensors_from_0_to_1_for_a_processor_that_does_not_rescale():
    model, processor = seeing()
    processor.image_processor.do_rescale = False
    data = [row | {"images": [np.asarray(picture(0), np.float32) / 255]} for row in image_rows("chat completion", 2)]
    assert_is_the_plain_step("sft", model, processor, data)


@pytest.mark.parametrize(
    ("objective", "family", "options"),
    [
        ("sft", "llava", {}),
        ("sft", "llava", {"global_batch_size": 5, "per_device_train_batch_size": 2, "compute_loss_func": "plain"}),
        pytest.param("sft", "idefics3", {"max_tokens_per_micro_batch": 1}, marks=slow),
        pytest.param("sft", "qwen2_vl", {"layout": "packed"}, marks=slow),
        pytest.param("sft", "gemma3", {"gradient_checkpointing": True}, marks=slow),
        pytest.param("sft", "llava", {"packing": True, "max_length": 100}, marks=slow),
        pytest.param("dpo", "qwen3_vl", {"layout": "padded"}, marks=slow),
        pytest.param("dpo", "idefics3", {"layout": "packed", "max_tokens_per_micro_batch": 150}, marks=slow),
        pytest.param("dpo", "llava", {"gradient_checkpointing": True, "precompute_ref_log_probs": False}, marks=slow),
    ],
)
def test_any_layout_and_split(objective, family, options):
    def plain(outputs, labels, num_items_in_batch):
        logits = outputs.logits[:, :-1].flatten(0, 1)
        return functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch

    options = options | ({"compute_loss_func": plain} if "compute_loss_func" in options else {})
    assert_is_the_plain_step(objective, *seeing(family), image_rows(KINDS[objective]), **options)


@slow
def test_a_model_that_reads_its_prompt_both_ways(said):
    def score(model, processor, row, side):
        inputs = processor(row["images"], "<image>" + row["prompt"], suffix=row[side], return_tensors="pt")
        labels = inputs.pop("labels")[0, 1:]
        losses = functional.cross_entropy(model(**inputs, use_cache=False).logits[0, :-1], labels, reduction="none")
        return -losses[labels >= 0]

    data = [row | {"images": [picture(n)]} for n, row in enumerate(image_rows("pair", 3))]
    assert_is_the_plain_step("dpo", *seeing("paligemma"), data, score)
    assert "with images: padded" in said()


@pytest.mark.parametrize(("family", "layout"), [("llava", "tree"), pytest.param("gemma3", "auto", marks=slow)])
def test_a_pairs_image_is_encoded_once_and_the_references_scores_are_cached(family, layout):
    data = [row | {"images": [picture(n)]} for n, row in enumerate(image_rows("chat pair", 3))]

    def counts():
        model, processor = seeing(family)
        run = trainer("dpo", data, model, processing_class=processor, layout=layout, num_train_epochs=2)
        watcher = TowerWatcher(run.model)
        run._task.current_scorer()  # which looks at the new hook
        watcher.trained = watcher.scored = 0
        run.train()
        return watcher.trained, watcher.scored

    assert counts() == (6, 3)
    assert counts() == (6, 0)
    data[1]["images"] = [picture(9)]
    assert counts() == (6, 1)


def test_the_probe_notices_a_model_whose_images_do_not_suit_the_tree(said):
    model, processor = seeing()

    def by_place(_, arguments, named):  # with images it counts positions along the row, which text never shows
        return arguments, named | ({} if named.get("pixel_values") is None else {"position_ids": None})

    model.model.register_forward_pre_hook(by_place, with_kwargs=True)
    assert_is_the_plain_step("sft", model, processor, image_rows("chat completion"))
    assert "with images: padded (not tree, as its output would be off by" in said()
    with pytest.raises(InputError, match="layout='tree' does not suit LlavaForConditionalGeneration's images"):
        trainer("sft", image_rows("chat completion"), model, processing_class=processor, layout="tree")


@pytest.mark.parametrize("family", ["llava", pytest.param("qwen2_vl", marks=slow)])
def test_a_frozen_tower_does_no_gradient_work(family):
    model, processor = seeing(family)
    before = {name: it.clone() for name, it in model.state_dict().items()}
    options = {"freeze_vision_tower": True, "gradient_checkpointing": True}
    run, tracked = trainer("sft", image_rows("chat completion"), model, processing_class=processor, **options), []
    block = next(it for it in model.get_encoder("image").modules() if isinstance(it, torch.nn.ModuleList))[0]
    block.register_forward_hook(lambda _, __, output: tracked.append(output.requires_grad))
    run.train()
    changed = [name for name, it in model.state_dict().items() if not torch.equal(it, before[name])]
    assert tracked
    assert not any(tracked)
    assert any("projector" in it or "merger" in it for it in changed)
    assert not any("vision_tower" in it or "visual.blocks" in it for it in changed)
