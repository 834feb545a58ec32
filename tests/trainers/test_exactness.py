"""However a step is computed, its loss and gradient are those of the plain computation."""

import math
import re

import pytest
import torch
import transformers
from packaging.version import Version
from peft import LoraConfig, get_peft_model

from support.models import tiny_model
from support.oracle import flat_weights, gap, loss_and_gradient
from support.runs import first_step, history, trainer
from support.text import rows, token_rows
from truestep.scoring import head, sdpa

OBJECTIVES = ["sft", "dpo"]
LAYOUT_OF = {
    **dict.fromkeys(["llama", "qwen3", "gpt2", "mistral", "gemma2", "granite"], "tree"),
    **dict.fromkeys(["cohere", "phi", "gpt_oss", "mixtral", "lfm2"], "tree"),
    **dict.fromkeys(["bloom", "mamba"], "padded"),
    "falcon": "padded" if Version(transformers.__version__) < Version("5.24") else "packed",
}


@pytest.fixture(autouse=True)
def _small_tiles_and_chunks(monkeypatch):
    """So that tiny batches cross the boundaries that real ones do."""
    monkeypatch.setattr(sdpa, "_CPU_TILE", 16)
    monkeypatch.setattr(sdpa, "_DEEP", 18)
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 400 * 7)


def check_against_oracle(objective, model, reference, data=None, **options):
    data = data or token_rows(objective, 7)
    reference = reference if objective == "dpo" else None
    expected_loss, expected_gradient = loss_and_gradient(model, data, reference)
    if reference is not None:
        options["ref_model"] = reference
    loss, gradient, forwards = first_step(objective, data, model, **options)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert gap(gradient, expected_gradient) <= 1e-5
    return forwards


@pytest.mark.parametrize("budget", [1, 45, None])
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("family", LAYOUT_OF)
@pytest.mark.slow_unless(lambda family, budget: budget == 45 or family in ("llama", "mixtral", "mamba"))
def test_any_family_at_any_budget(family, objective, budget):
    model, reference = tiny_model(family), tiny_model(family, seed=1)
    forwards = check_against_oracle(objective, model, reference, max_tokens_per_micro_batch=budget)
    assert forwards.layouts == {LAYOUT_OF[family]}
    assert {1: len(forwards.calls) == 7, 45: len(forwards.calls) > 1, None: len(forwards.calls) == 1}[budget]


@pytest.mark.parametrize("layout", ["tree", "packed", "padded"])
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
@pytest.mark.slow_unless(lambda family, objective: family == "llama" or objective == "dpo")
def test_any_layout(family, objective, layout):
    model, reference = tiny_model(family), tiny_model(family, seed=1)
    forwards = check_against_oracle(objective, model, reference, layout=layout, max_tokens_per_micro_batch=60)
    assert forwards.layouts == {layout}


@pytest.mark.parametrize("options", [None, {"use_reentrant": True}])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_with_activation_checkpointing(objective, options):
    model, reference = tiny_model("mistral"), tiny_model("mistral", seed=1)
    check_against_oracle(
        objective, model, reference, gradient_checkpointing=True, gradient_checkpointing_kwargs=options
    )


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize(
    "targets",
    [{"target_modules": ["q_proj", "lm_head"]}, {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}],
)
def test_with_an_adapter_on_the_head(objective, targets):
    model = get_peft_model(tiny_model("granite"), LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **targets))
    assert check_against_oracle(objective, model, tiny_model("granite", seed=1)).layouts == {"tree"}


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("phimoe", {"sliding_window": 16}),
        ("llama4_text", {"attention_chunk_size": 16}),
        ("llama4_text", {"floor_scale": 16, "attn_scale": 2.0}),
        ("llama", {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
        (
            "llama",
            {
                "rope_parameters": {
                    "rope_type": "longrope",
                    "factor": 32.0,
                    "original_max_position_embeddings": 16,
                    "short_factor": [1.0] * 4,
                    "long_factor": [3.0] * 4,
                }
            },
        ),
    ],
)
def test_sequences_that_reach_a_length_dependent_feature_fall_back(said, objective, family, changes):
    def length(row):
        return len(row.get("input_ids") or row["prompt_ids"] + row["chosen_ids"])

    # Shortest first, and chosen no longer than rejected, since the oracle's dynamic RoPE remembers the longest so far.
    data = sorted(token_rows(objective, 12), key=length)
    if objective == "dpo":
        data = [row | {"rejected_ids": [*row["chosen_ids"][:-1], 61]} for row in data]
    forwards = check_against_oracle(
        objective, tiny_model(family, **changes), tiny_model(family, seed=1, **changes), data
    )
    assert forwards.layouts == {"tree", "padded"}
    assert re.search(r"tree \((examples of over|sequences of) 1[56] tokens", said())


@pytest.mark.parametrize(("objective", "kind"), [("sft", "messages"), ("dpo", "chat pair")])
def test_a_whole_run_and_its_metrics_do_not_depend_on_the_split(objective, kind):
    def run(**split):
        finished = trainer(
            objective,
            rows(kind, 14),
            eval_dataset=rows(kind, 5, seed=1),
            train_sampling_strategy="random",
            num_train_epochs=2,
            logging_steps=2,
            eval_strategy="epoch",
            learning_rate=0.02,
            **split,
        )
        finished.train()
        is_timing = ("runtime", "per_second")
        log = [{k: v for k, v in row.items() if not k.endswith(is_timing)} for row in finished.state.log_history]
        return flat_weights(finished.model) - flat_weights(tiny_model()), log

    expected_change, expected_log = run(per_device_train_batch_size=4, layout="padded", per_device_eval_batch_size=5)
    for split in (
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "per_device_eval_batch_size": 1},
        {"per_device_train_batch_size": 3, "global_batch_size": 4, "layout": "packed", "per_device_eval_batch_size": 2},
    ):
        change, log = run(**split)
        assert gap(change, expected_change) <= 1e-4  # of the change, which is a small part of fp32 weights
        assert log == [pytest.approx(row, rel=1e-5, abs=1e-5) for row in expected_log]


def test_a_short_last_step_is_not_scaled_down():
    run = trainer(
        "sft", rows("text", 1) * 10, per_device_train_batch_size=2, gradient_accumulation_steps=2, learning_rate=0
    )
    run.train()
    for key in ("loss", "grad_norm"):
        assert history(run, key) == pytest.approx([history(run, key)[0]] * 3, rel=1e-6)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_dpo_starts_at_ln_2_even_with_dropout(family):
    rates = {"llama": {"attention_dropout": 0.3}, "gpt2": {"attn_pdrop": 0.3, "resid_pdrop": 0.3}}[family]
    model = tiny_model(family, **rates).train()
    run = trainer("dpo", rows("pair", 8), model, per_device_train_batch_size=1, gradient_accumulation_steps=8)
    run.train()
    first = run.state.log_history[0]
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert [first[f"rewards/{name}"] for name in ("chosen", "rejected", "accuracies")] == pytest.approx(
        [0] * 3, abs=1e-6
    )

    ids = torch.tensor([[5, 6, 7, 8]])
    assert not torch.equal(model(ids).logits, model(ids).logits), "the model's dropout must be back afterwards"
