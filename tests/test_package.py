"""The package's shape: what is public, and which way imports run."""

import ast
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import truestep
from support import distilling, kto, rewards
from support.runs import trainer
from support.text import rows

ROOT = Path(__file__).parents[1]
SOURCE = Path(truestep.__file__).parent

OF_EVERY_TRAINER = {
    *("accelerator", "add_callback", "args", "autocast_smart_context_manager", "call_model_init", "callback_handler"),
    *("can_return_loss", "close", "compute_loss", "compute_loss_context_manager", "compute_loss_func"),
    *("compute_metrics", "control", "create_model_card", "create_optimizer", "create_optimizer_and_scheduler"),
    *("create_scheduler", "current_flos", "current_gradient_accumulation_steps", "data_collator", "deepspeed", "end"),
    *("eval_dataset", "evaluate", "evaluation_loop", "floating_point_ops", "gather_function", "get_batch_samples"),
    *("get_cp_size", "get_decay_parameter_names", "get_eval_dataloader", "get_learning_rates"),
    *("get_num_trainable_parameters", "get_optimizer_cls_and_kwargs", "get_optimizer_group", "get_sp_size"),
    *("get_test_dataloader", "get_total_train_batch_size", "get_tp_size", "get_train_dataloader", "hp_name"),
    *("hp_search_backend", "hub_model_id", "hyperparameter_search", "is_deepspeed_enabled"),
    *("is_distributed_loading_by_transformers", "is_fsdp_enabled", "is_fsdp_xla_enabled", "is_fsdp_xla_v1_enabled"),
    *("is_fsdp_xla_v2_enabled", "is_in_train", "is_local_process_zero", "is_model_parallel", "is_world_process_zero"),
    *("label_names", "label_smoother", "log", "log_metrics", "loss_is_scaled_for_ga", "lr_scheduler", "metrics_format"),
    *("model", "model_accepts_loss_kwargs", "model_init", "model_wrapped", "neftune_noise_alpha", "num_examples"),
    *("optimizer", "optimizer_cls_and_kwargs", "place_model_on_device", "pop_callback", "predict", "prediction_step"),
    *("preprocess_logits_for_metrics", "processing_class", "push_to_hub", "remove_callback", "save_metrics"),
    *("save_model", "save_state", "state", "store_flos", "tokenizer", "train", "train_dataset", "training_step"),
    *("use_apex", "verify"),
}
OF_BOTH = {
    *("aux_loss_enabled", "maybe_activation_offload_context", "padding_free", "router_aux_loss_coef"),
}
OF_SFT = {
    *("chat_template", "completion_only_loss", "num_virtual_tokens"),
}
OF_DPO = {
    *("beta", "compute_ref_log_probs", "dpo_loss", "f_alpha_divergence_coef", "f_divergence_type"),
    *("get_batch_loss_metrics", "label_smoothing", "ld_alpha", "loss_type", "loss_types", "loss_weights"),
    *("precompute_ref_logps", "ref_model", "reference_free", "use_weighting"),
}


def test_imports_run_down_the_table_in_the_docs():
    table = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").partition("\n## ")[0]
    order = re.findall(r"(?m)^\| `(\w+)(?:/|\.py)` \|", table)
    files = [path.relative_to(SOURCE) for path in SOURCE.rglob("*.py")]
    assert set(order) == {Path(it.parts[0]).stem for it in files} - {"__init__", "__main__"}
    upwards = [
        f"{file} imports {node.module}"
        for file in files
        if (own := Path(file.parts[0]).stem) in order
        for node in ast.walk(ast.parse((SOURCE / file).read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("truestep.")
        if order.index(node.module.split(".")[1]) < order.index(own)
    ]
    assert upwards == []


def test_every_public_name_is_there_and_in_the_manual():
    guides = (page for page in (ROOT / "docs").glob("*.md") if page.name != "api.md")  # which is generated
    manual = "".join(page.read_text(encoding="utf-8") for page in guides)
    assert [name for name in truestep.__all__ if not getattr(truestep, name) or f"`{name}`" not in manual] == []
    assert set(dir(truestep)) == {*truestep.__all__, "__version__"}


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_package():
    shutil.copytree(ROOT / "src/truestep", "src/truestep", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, name)
    files = {it.relative_to("src").as_posix() for it in Path("src").rglob("*") if it.is_file()}
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], check=True, capture_output=True, timeout=120)
    [wheel] = Path("dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        assert files - {*archive.namelist()} == set()


@pytest.mark.parametrize(("objective", "kind"), [("any", None), ("sft", "text"), ("dpo", "pair")])
def test_a_trainer_has_these_public_names_and_no_others(objective, kind):
    """Each is a promise for all later releases."""
    run = trainer(objective, kind and rows(kind, 2))
    expected = OF_EVERY_TRAINER | {"any": set(), "sft": OF_BOTH | OF_SFT, "dpo": OF_BOTH | OF_DPO}[objective]
    assert {name for name in dir(run) if not name.startswith("_")} == expected


OF_SAMPLING = {
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_completion_length"),
    *("log_completions", "log_unique_prompts", "num_completions_to_print", "chat_template_kwargs"),
}


def test_so_have_those_of_kto_reward_models_and_distillation():
    of_kto = {"beta", "calculate_KL", "desirable_weight", "loss_type", "precompute_ref_logps", "ref_model"}
    of_distillation = {"beta", "teacher_models"} | OF_SAMPLING
    common = OF_EVERY_TRAINER | OF_BOTH
    for run, expected in (
        (kto.build(kto.labelled_rows(2)), common | of_kto | {"undesirable_weight"}),
        (rewards.reward_trainer(rows("pair", 2)), common),
        (distilling.distiller(), common - {"compute_loss", "compute_loss_func"} | of_distillation),
    ):
        assert {name for name in dir(run) if not name.startswith("_")} == expected


def test_so_have_those_of_grpo_and_rloo(model_folder):
    shared = (OF_EVERY_TRAINER | OF_BOTH | OF_SAMPLING) - {"compute_loss_func"} | {
        *("beta", "epsilon_low", "epsilon_high", "mask_truncated_completions", "use_vllm"),
        *("num_generations", "num_generations_eval", "num_iterations", "ref_model"),
        *("reward_func_names", "reward_funcs", "reward_processing_classes", "reward_weights", "rollout_func"),
        *(f"vllm_importance_sampling_{it}" for it in ("correction", "mode", "clip_min", "clip_max")),
    }
    of_grpo = {"importance_sampling_level", "loss_type", "scale_rewards", "multi_objective_aggregation"}
    of_grpo |= {"off_policy_mask_threshold", "top_entropy_quantile", "entropy_coef", "use_adaptive_entropy"}
    of_rloo = {"normalize_advantages", "reward_clip_range"}
    for kind, expected in (truestep.GRPOTrainer, shared | of_grpo), (truestep.RLOOTrainer, shared | of_rloo):
        run = kind(model_folder, lambda completions, **_: list(map(len, completions)))
        assert {name for name in dir(run) if not name.startswith("_")} == expected


def test_verify_gives_these_keys():
    [first, *_] = trainer("sft", rows("text", 2)).verify()
    assert list(first) == ["name", "micro_batches", "loss", "loss_gap", "gradient_gap", "same"]
