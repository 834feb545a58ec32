"""DPO's reference is computed once, is known by its content, and is never the trained policy."""

import gc
import os
import shutil
import weakref
from pathlib import Path

import datasets
import pytest
import torch
import trl
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback

from support.models import tiny_model
from support.oracle import dpo_loss
from support.processes import values
from support.runs import PLAIN, history, trainer
from support.text import rows, token_rows, tokenizer
from truestep import InputError
from truestep.scoring.scorer import Scorer
from truestep.scoring.scores import Detail

PAIRS, UNSEEN = token_rows("dpo", 7), token_rows("dpo", 4, seed=9)


@pytest.fixture
def scored(monkeypatch):
    """The number of pairs in each pass of a reference."""
    counts, score = [], Scorer.__call__

    def watched(scorer, batch, head):
        if head.detail == Detail.LOG_PROBS:
            counts.append(len(batch.sequences) // 2)
        return score(scorer, batch, head)

    monkeypatch.setattr(Scorer, "__call__", watched)
    return counts


def trained(pairs=PAIRS, model=None, **options):
    shutil.rmtree("out", ignore_errors=True)
    run = trainer("dpo", pairs, model, **{"global_batch_size": 2, **options})
    run.train()
    return run


def cache_files():
    return list(Path(os.environ["XDG_CACHE_HOME"], "truestep").rglob("*.scores"))


def test_the_reference_batch_size_is_obeyed_and_changes_no_value(scored):
    expected = history(trained(ref_model=tiny_model(seed=1), precompute_ref_log_probs=False))
    assert (scored, cache_files()) == ([2, 2, 2, 1], [])
    for size, passes in {1: [1] * 7, 3: [3, 3, 1], 16: [7]}.items():
        scored.clear()
        run = trained(ref_model=tiny_model(seed=1), precompute_ref_batch_size=size, ref_cache_dir=f"cache-{size}")
        assert (scored, history(run)) == (passes, pytest.approx(expected, rel=1e-5))


def test_all_scoring_comes_before_step_1_and_a_second_run_does_none(scored):
    class Counting(TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.before = sum(scored)

    def run(**options):
        forwards, reference = [], tiny_model(seed=1)
        reference.register_forward_hook(lambda *_: forwards.append(1))
        trained(ref_model=reference, eval_dataset=UNSEEN, eval_strategy="epoch", num_train_epochs=2, **options)
        return len(forwards)

    assert run(callbacks=[counting := Counting()], precompute_ref_log_probs=True) > 0
    assert counting.before == sum(scored) == 11
    assert run(learning_rate=0.01, beta=0.3, layout="padded", seed=3) == 0


def test_unasked_only_the_pairs_that_the_run_reaches_are_scored_and_added_rows_alone_later(scored):
    trained(max_steps=2, train_sampling_strategy="random")
    assert sum(scored) == 4
    trained(max_steps=2, precompute_ref_log_probs=True)
    assert sum(scored) == 7
    trained(UNSEEN[:1] + PAIRS)
    assert sum(scored) == 8


def test_a_model_by_name_and_as_an_object_share_the_cache(scored):
    tiny_model().save_pretrained("saved")
    trained()
    trained(model="saved")
    trained(model=tiny_model(seed=2), ref_model="saved")
    assert sum(scored) == 7


@pytest.mark.parametrize("change", ["weight", "config", "token", "mask", "precision"])
def test_what_changes_a_score_misses_the_cache(change, scored):
    trained()
    model, [first, *rest] = tiny_model(**({"rms_norm_eps": 0.1} if change == "config" else {})), PAIRS
    model.model.norm.weight.data[3] += 1e-6 * (change == "weight")
    if change == "token":
        first = first | {"chosen_ids": [*first["chosen_ids"][:-1], 99]}
    if change == "mask":
        *prompt, last = first["prompt_ids"]
        first = {"prompt_ids": prompt} | {side: [last, *first[side]] for side in ("chosen_ids", "rejected_ids")}
    trained([first, *rest], model, bf16=change == "precision")
    assert sum(scored) == 7 + (1 if change in ("token", "mask") else 7)


def test_an_interrupted_pass_continues(scored):
    def interrupt(*_):
        if len(scored) == 4:
            raise KeyboardInterrupt

    model = tiny_model()
    with model.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        trained(model=model, precompute_ref_batch_size=1)
    scored.clear()
    trained(precompute_ref_batch_size=1)
    assert scored == [1] * 4


@pytest.mark.parametrize("damage", ["a byte", "cut short", "all of it"])
def test_a_damaged_cache_is_recomputed(damage, scored):
    expected = history(trained())
    [path] = cache_files()
    content = bytearray(path.read_bytes())
    content[30] ^= damage == "a byte"
    path.write_bytes({"cut short": content[:-3], "all of it": b"\xff" * 99}.get(damage, content))
    assert history(trained()) == pytest.approx(expected, rel=1e-5)
    assert sum(scored) == 7 + (7 if damage == "all of it" else 1)


def test_a_cache_that_cannot_be_written_costs_one_warning(said):
    Path("taken").touch()
    trained(ref_cache_dir="taken", precompute_ref_batch_size=1)
    assert said().count("cannot be kept in taken") == 1


def test_two_jobs_share_a_cache_and_another_process_count_reuses_it(scored):
    def job(number):
        os.mkdir(f"job-{number}")
        os.chdir(f"job-{number}")
        trained(PAIRS[2 * number :][:5], precompute_ref_batch_size=1)

    values(2, job, variables=lambda *_: {})
    assert values(2, lambda _: trainer("dpo", PAIRS, fsdp=True).train() and sum(scored)) == [0, 0]


def test_processes_share_the_scoring(scored):
    assert values(2, lambda _: trainer("dpo", PAIRS, precompute_ref_batch_size=2).train() and scored) == [
        [2, 2],
        [2, 1],
    ]


def test_a_run_keeps_its_scores_in_its_own_folder(scored):
    trained()
    shutil.rmtree(os.environ["XDG_CACHE_HOME"])
    trainer("dpo", PAIRS, overwrite_output_dir=True).train()
    assert sum(scored) == 7


def live_weights(shape):
    gc.collect()
    tensors = [it for it in gc.get_objects() if type(it) in (torch.Tensor, torch.nn.Parameter) and not it.is_meta]
    return len({it.data_ptr() for it in tensors if it.shape == shape})


@pytest.mark.parametrize("given", ["nothing", "an object", "a name", "an adapter"])
def test_no_second_model_is_in_memory_during_training(given):
    class Counting(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.models = live_weights((37, 32)) / 4

    tiny_model(intermediate_size=37, seed=1).save_pretrained("saved")
    options = {
        "nothing": dict,
        "an object": lambda: {"ref_model": tiny_model(intermediate_size=37, seed=1)},
        "a name": lambda: {"ref_model": "saved"},
        "an adapter": lambda: {"peft_config": LoraConfig(r=2), "precompute_ref_log_probs": False},
    }[given]
    run = trainer("dpo", PAIRS, tiny_model(intermediate_size=37), callbacks=[it := Counting()], **options())
    run.train()
    run.evaluate(UNSEEN)
    assert (it.models, live_weights((37, 32)) / 4) == (1, 1)


def with_trained_adapter():
    model = get_peft_model(tiny_model("qwen3"), LoraConfig(r=2, modules_to_save=["lm_head"], init_lora_weights=False))
    model.base_model.model.lm_head.modules_to_save["default"].weight.data *= 1.1
    return model


@pytest.mark.parametrize(("size", "fsdp"), [(1, False), (2, False), (2, True)], ids=["alone", "ddp", "fsdp"])
@pytest.mark.parametrize("precomputes", [True, False])
@pytest.mark.parametrize("given", ["object", "name", "ref object", "ref name", "adapter"])
@pytest.mark.slow_unless(
    lambda given, precomputes, size: size == 1 or (given, precomputes) in (("name", True), ("adapter", False))
)
def test_unseen_pairs_after_training_meet_the_true_reference(given, precomputes, size, fsdp):
    tiny_model("qwen3").save_pretrained("saved")
    make = with_trained_adapter if given == "adapter" else lambda: tiny_model("qwen3")

    def evaluate(_):
        policy = "saved" if given == "name" else tiny_model("qwen3", seed=1) if "ref" in given else make()
        reference = {"ref object": make(), "ref name": "saved"}.get(given)
        run = trainer(
            "dpo",
            PAIRS,
            policy,
            ref_model=reference,
            precompute_ref_log_probs=precomputes,
            fsdp=fsdp,
            num_train_epochs=2,
        )
        run.train()
        loss = run.evaluate(UNSEEN)["eval_loss"]
        with torch.no_grad():
            return loss, dpo_loss(run.model, make(), UNSEEN).item(), history(run, "rewards/chosen")[0]

    for loss, expected, first_reward in values(size, evaluate):
        assert loss == pytest.approx(expected, rel=1e-5)
        assert abs(loss - 0.69315) > 1e-3
        assert (abs(first_reward) < 1e-6) == ("ref" not in given)
    assert len(list(Path("out/reference").glob("*/weights.safetensors"))) == ("name" not in given)


@pytest.mark.parametrize("role", ["model", "ref_model"])
def test_a_reference_that_has_changed_or_gone_is_refused(role):
    tiny_model().save_pretrained("saved")
    run = trained(**{role: "saved"})
    tiny_model(seed=5).save_pretrained("saved")
    with pytest.raises(InputError, match="no longer those that this trainer began with"):
        run.evaluate(UNSEEN)

    run = trained(**{role: tiny_model()})
    shutil.rmtree("out/reference")
    with pytest.raises(InputError, match="cannot be read back"):
        run.evaluate(UNSEEN)


def test_a_model_that_is_saved_over_its_source_keeps_its_reference():
    tiny_model().save_pretrained("out")
    run = trainer("dpo", PAIRS, "out", overwrite_output_dir=True)
    run.train()
    run.save_model()
    assert run.evaluate(UNSEEN)["eval_loss"] == pytest.approx(
        dpo_loss(run.model, tiny_model(), UNSEEN).item(), rel=1e-5
    )


def test_a_ref_model_that_nobody_else_holds_is_freed():
    run = trainer("dpo", PAIRS, ref_model=(model := tiny_model(seed=1)))
    is_alive = weakref.ref(model)
    del model
    run.train()
    assert is_alive() is None


@pytest.mark.parametrize("precomputes", [True, False])
def test_rewards_start_at_0_with_dropout(precomputes):
    model = tiny_model("gpt2", resid_pdrop=0.3, attn_pdrop=0.3).train()
    run = trained(model=model, precompute_ref_log_probs=precomputes)
    assert history(run, "rewards/chosen")[0] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("own_reference", [False, True])
def test_a_synced_reference_gives_trls_losses_on_any_layout(own_reference, model_folder):
    pairs = rows("pair", 12)
    settings = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.7, "num_train_epochs": 2}
    theirs = trl.DPOTrainer(
        model_folder,
        tiny_model(seed=own_reference),
        trl.DPOConfig("trl", per_device_train_batch_size=4, report_to="none", disable_tqdm=True, **(PLAIN | settings)),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=tokenizer(),
    )
    theirs.train()

    def train(_, **more):
        reference = {"ref_model": tiny_model(seed=1)} if own_reference else {}
        run = trainer("dpo", pairs, model_folder, global_batch_size=4, **settings, **reference, **more)
        run.train()
        return history(run)

    for losses in [train(0), *values(2, lambda rank: train(rank, fsdp=True))]:
        assert losses == pytest.approx(history(theirs), abs=1e-4)
    with pytest.raises(InputError, match="sync_ref_model cannot be used with an adapter"):
        trainer("dpo", pairs, sync_ref_model=True, peft_config=LoraConfig())


def test_a_model_that_was_cast_misses_the_cache_of_one_that_was_loaded_so(scored):
    tiny_model().save_pretrained("saved")
    trained(model=tiny_model().bfloat16())
    trained(model="saved", model_init_kwargs={"dtype": "bfloat16"})
    assert sum(scored) == 14


@pytest.mark.parametrize(
    "change",
    [
        lambda it: it.merge_adapter(),
        lambda it: it.merge_and_unload(),
        lambda it: it.get_input_embeddings().weight.mul_(2),
    ],
)
def test_a_base_that_has_changed_under_the_adapter_is_refused(change):
    run = trained(peft_config=LoraConfig(r=2))
    change(run.model)
    with pytest.raises(InputError, match="no longer those that this trainer began with"):
        run.evaluate(UNSEEN)
