"""Models with convolutions and scans take the tree, and have the gradient of the plain computation."""

import copy
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional
from transformers import AutoModelForSequenceClassification

import truestep
from support import text
from support.counting import Operations
from support.models import HYBRIDS, tiny_model
from support.oracle import flat_gradient, flat_weights, gap, loss_and_gradient
from support.processes import values
from support.runs import PLAIN, ForwardWatcher, GradientWatcher, StopAt, first_step, trainer
from support.saving import qwen3_5
from support.text import token_rows
from truestep import InputError
from truestep.engine.footprint import saved_storages
from truestep.models.modes import checkpointing_activations
from truestep.models.precision import Precision
from truestep.scoring import probe as probing
from truestep.scoring.layouts import lay_out
from truestep.scoring.mixers import rows, switching
from truestep.scoring.planner import SequenceBatch
from truestep.scoring.probe import probe
from truestep.scoring.reference import scores as reference_scores
from truestep.scoring.scorer import head_input

CPU = Precision(torch.device("cpu"))
WAYS = ["branches", "paths"]
slow = pytest.mark.slow


def cases(every, quick):
    return [pytest.param(*it, marks=() if it in quick else slow) for it in every]


@pytest.fixture
def only(monkeypatch):
    """Leaves the probe one way for the mixers, as fused kernels do."""
    return lambda way: monkeypatch.setattr(probing, "mixings_for", lambda *_: [way])


def forked_rows(objective):
    """Forks at depths 0, 1, 2 and 70, runs of one token and of more than a chunk, and a sequence within another."""
    rng = random.Random(0)
    long, other = ([first, *rng.choices(range(10, 60), k=size)] for first, size in [(5, 69), (7, 11)])
    triples = [
        (long, [4, *other], [6]),
        (long, [4, 9, 9], [4, 9, 9, *other]),
        ([5, 8], [4, 4, 4], [6, *other]),
        ([5], [9, *long], [8, 4, 3]),
        (other, [4, 5], [6, 5]),
        ([8], [3], [4, 6]),
    ]
    if objective == "dpo":
        return [dict(zip(["prompt_ids", "chosen_ids", "rejected_ids"], it, strict=True)) for it in triples]
    pairs = [(prompt, answer) for prompt, *answers in triples for answer in answers]
    return [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for prompt, answer in pairs]


def assert_exact(objective, model, reference=None, data=None, layouts=("tree",), **options):
    data = data or forked_rows(objective)
    expected_loss, expected = loss_and_gradient(model, data, reference)
    options |= {} if reference is None else {"ref_model": reference}
    loss, gradient, forwards = first_step(objective, data, model, **options)
    assert forwards.layouts == set(layouts)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert gap(gradient, expected) <= 1e-5
    # A scan's own weights have a small part of the whole gradient, in which their error would not show.
    sizes = [it.numel() for it in model.parameters() if it.requires_grad]
    both = zip(gradient.split(sizes), expected.split(sizes), strict=True)
    assert max(gap(*it) for it in both if it[1].norm() > 1e-5 * expected.norm()) < 1e-3


MOST_TUNED = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2", "lfm2_moe", "granitemoehybrid", "nemotron_h"]


@pytest.mark.parametrize(
    ("family", "objective"),
    cases(
        [(it, "dpo") for it in MOST_TUNED] + [(it, "sft") for it in HYBRIDS],
        [("qwen3_5_text", "dpo"), ("nemotron_h", "dpo"), ("granitemoehybrid", "sft"), ("minimax", "sft")],
    ),
)
def test_each_family_takes_the_tree(family, objective, said):
    if family == "mamba2" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("its layers may get no extra arguments")
    assert_exact(objective, tiny_model(family), tiny_model(family, seed=1) if objective == "dpo" else None)
    way = "paths" if family in ("jamba", "minimax", "recurrent_gemma") else "branches"
    assert f"Layout of the model: tree (convolutions and scans run along its {way}" in said()


@pytest.mark.parametrize("family", ["lfm2_moe", *(pytest.param(it, marks=slow) for it in ("qwen3_next", "nemotron_h"))])
def test_along_whole_paths(family, only):
    only("paths")
    assert_exact("sft", tiny_model(family))


@pytest.mark.parametrize("way", ["branches", pytest.param("paths", marks=slow)])
def test_packed_rows(way, only):
    only(way)
    assert_exact("sft", tiny_model("nemotron_h"), data=token_rows("sft", 5), layouts=["packed"], layout="packed")


def test_granites_dense_hybrids_have_no_balancing_loss(said):
    model, data = tiny_model("granitemoehybrid", num_local_experts=0, router_aux_loss_coef=0.001), token_rows("sft", 3)
    gradient = first_step("sft", data, model)[1]
    assert "balancing" not in said()
    with pytest.raises(InputError, match="has no balancing loss"):
        trainer("sft", data, model, router_aux_loss_coef=0.1)
    model.config.router_aux_loss_coef = 0.0  # for the oracle
    assert gap(gradient, loss_and_gradient(model, data)[1]) <= 1e-5


def test_qwen3_5_with_its_vision_tower():
    torch.manual_seed(0)
    assert_exact("sft", qwen3_5().eval(), data=token_rows("sft", 4))


@pytest.mark.parametrize(
    ("way", "is_reentrant"), cases([(way, it) for way in WAYS for it in (False, True)], [("paths", False)])
)
def test_with_lora_and_checkpointing_and_rows_that_are_computed_again(way, is_reentrant, only, monkeypatch):
    only(way)
    monkeypatch.setattr(rows, "MOST_KEPT", 1)
    adapter = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(tiny_model("qwen3_5_text"), adapter)
    assert any("linear_attn.out_proj.lora_A" in name for name, _ in model.named_modules())
    checkpointing = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": is_reentrant}}
    assert_exact("sft", model, data=token_rows("sft", 9), **checkpointing)


def states_of(scorer, sequences):
    inputs = lay_out(sequences, "tree", CPU.device).model_inputs
    return head_input(scorer.model, scorer.head.module, inputs)[0]


def on_the_tree(scorer):
    return scorer.ready_for(SequenceBatch("tree"))


@pytest.mark.parametrize("way", WAYS)
def test_a_layer_that_runs_again_follows_its_own_tree(way, only):
    only(way)
    scorer = probe(model := tiny_model("lfm2").train(), CPU, "tree")
    trees = [[np.array(it, dtype=np.int32) for it in tree] for tree in ([[4, 5, 6], [4, 7]], [[4, 5], [6, 7]])]

    def gradient():
        model.zero_grad()
        with on_the_tree(scorer):
            sum(states_of(scorer, it)[:, 0].sum() for it in trees).backward()
        return flat_gradient(model)

    expected = gradient()
    with checkpointing_activations(model, None):
        assert gap(gradient(), expected) < 1e-6


@pytest.mark.parametrize("way", WAYS)
def test_hooks_in_and_on_a_mixer(way, only):
    only(way)
    model, data = tiny_model("lfm2"), token_rows("sft", 4)
    mixer = model.model.layers[0].conv
    mixer.in_proj.register_forward_hook(lambda _, __, output: 1.5 * output)
    mixer.register_forward_hook(lambda _, __, output: output.tanh())
    assert_exact("sft", model, data=data)


def test_a_layer_that_mixes_tokens_in_an_unknown_way_is_padded(said):
    class Smoothing(nn.Linear):
        def forward(self, states):
            return super().forward(states + 0.05 * states.cumsum(1))

    model = tiny_model("lfm2")
    model.model.layers[1].feed_forward.w1.__class__ = Smoothing
    assert_exact("sft", model, data=token_rows("sft", 4), layouts=["padded"])
    assert "not tree, as sequences would see each other" in said()


def test_a_kernel_that_does_a_mixers_whole_work_in_training_gets_paths(said, monkeypatch):
    """It stands in for mamba_ssm's, which reads the weights of the convolution and of the last projection."""

    def kernel(projected, weight, bias, *_, outproj_weight, **__):
        rows = projected[..., : len(weight)].transpose(1, 2)
        mixed = functional.conv1d(functional.pad(rows, (3, 0)), weight[:, None], bias, groups=len(weight))
        return mixed.cumsum(2).transpose(1, 2)[..., : outproj_weight.shape[1]].tanh() @ outproj_weight.T

    model = tiny_model("nemotron_h").train()
    file = sys.modules[type(model).__module__]
    if not hasattr(file, "mamba2_split_conv1d_scan_combined"):
        pytest.skip("this transformers has no such function")
    monkeypatch.setattr(file, "mamba2_split_conv1d_scan_combined", kernel)
    assert_exact("sft", model, data=token_rows("sft", 4))
    assert "along its paths" in said()


def test_a_gpu_with_fused_scans_gets_paths(monkeypatch):
    model, gpu = tiny_model("qwen3_next"), torch.device("cuda")
    on_a_cpu = switching.mixings_for(model, CPU.device)
    assert switching.mixings_for(model, gpu) == on_a_cpu
    monkeypatch.setitem(sys.modules, "fla", sys)
    assert (switching.mixings_for(model, gpu), switching.mixings_for(model, CPU.device)) == (["paths"], on_a_cpu)


@pytest.mark.parametrize("way", WAYS)
def test_the_model_is_as_it_was_between_micro_batches(way, only):
    only(way)
    model, prompt = tiny_model("nemotron_h"), torch.tensor([[5, 6, 7]])
    file = sys.modules[type(model).__module__]

    def snapshot():
        parts = [("forward" in vars(it), len(it._forward_pre_hooks), len(it._forward_hooks)) for it in model.modules()]
        return parts, dict(vars(file)), model.generate(prompt, max_new_tokens=3, do_sample=False).tolist()

    before, scorer = snapshot(), probe(model, CPU, "tree")
    failing = model.model.layers[0].mixer.out_proj.register_forward_pre_hook(lambda *_: 1 / 0)
    with failing, pytest.raises(ZeroDivisionError), on_the_tree(scorer):
        states_of(scorer, [np.array([4, 5], dtype=np.int32)])
    assert snapshot() == before


def test_another_thread_runs_a_model_of_the_family_meanwhile():
    scorer, other, found = probe(tiny_model("nemotron_h"), CPU, "tree"), tiny_model("nemotron_h", seed=1), []
    prompt = torch.tensor([[5, 6, 7, 8]])

    def meanwhile(*_):
        with ThreadPoolExecutor(1) as thread:
            found.append(thread.submit(other, prompt, use_cache=False).result(timeout=60).logits)

    with scorer.model.model.layers[0].mixer.in_proj.register_forward_hook(meanwhile), on_the_tree(scorer):
        states_of(scorer, [np.array(it, dtype=np.int32) for it in ([4, 5], [6, 7])])
    assert torch.equal(found[0], other(prompt, use_cache=False).logits)


def test_a_tower_and_a_pointwise_convolution_are_no_mixers():
    model = tiny_model()
    model.model.tower = tiny_model("lfm2").model  # where Phi-4 has its audio model
    model.model.layers[0].pointwise = nn.Conv1d(32, 32, 1)
    planner = probe(model, CPU, "auto").planner
    assert (planner.layout, planner.mixing) == ("tree", None)


@pytest.mark.parametrize(("family", "a_log"), cases([("qwen3_5_text", -8), ("nemotron_h", -8), ("nemotron_h", 7)], []))
def test_a_chain_of_forks_with_a_decay_that_is_slight_or_underflows(family, a_log):
    model, trunk = tiny_model(family), random.Random(0).choices(range(10, 60), k=140)
    for name, weight in model.named_parameters():
        if "A_log" in name:
            weight.data.fill_(a_log)
    every = [trunk, trunk, trunk[:100], *([*trunk[:fork], 4, 5] for fork in (1, 2, 3, 4, 5, 135))]
    assert_exact("sft", model, data=[{"input_ids": it, "labels": [-100, *it[1:]]} for it in every])


def wide_tree(answers, answer_length, prompt_length=120):
    return [np.array([*range(4, 4 + prompt_length), *[200 + it] * answer_length], np.int32) for it in range(answers)]


@pytest.mark.parametrize("way", WAYS)
def test_a_mixers_linear_layers_run_once_a_node(way, only):
    only(way)
    scorer = probe(tiny_model("nemotron_h"), CPU, "tree")
    with torch.no_grad(), on_the_tree(scorer), Operations() as seen:
        states_of(scorer, wide_tree(2, 5))
    mixer = scorer.model.model.layers[0].mixer
    for layer in (mixer.in_proj, mixer.out_proj):
        products = [it for it in seen.seen if any(part.data_ptr() == layer.weight.data_ptr() for part in it.inputs)]
        assert [len(it.outputs[0]) for it in products] == [130]


@pytest.mark.parametrize(
    ("family", "way"),
    cases([(it, way) for it in ("qwen3_5_text", "nemotron_h") for way in WAYS], [("qwen3_5_text", "branches")]),
)
def test_a_wide_tree_keeps_no_more_than_the_plan_for_memory_counts(family, way, only):
    """The plan measures one unbranched sequence, and counts `MOST_KEPT` times as much for each node."""
    only(way)
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 2}
    heads = heads if family == "qwen3_5_text" else {"mamba_head_dim": 64, "ssm_state_size": 128, "chunk_size": 64}
    scorer = probe(tiny_model(family, **heads), CPU, "tree")

    def kept(sequences):
        with on_the_tree(scorer), saved_storages(scorer.model) as sizes:
            nodes = len(states_of(scorer, sequences))
        return sum(sizes.values()) / nodes

    allowed = rows.MOST_KEPT * kept(wide_tree(1, 8))
    for sequences in (wide_tree(32, 1), wide_tree(16, 8), wide_tree(2, 8)):
        assert kept(sequences) <= allowed


@slow
@pytest.mark.parametrize(("family", "way"), [("qwen3_next", "branches"), ("granitemoehybrid", "paths")])
def test_under_autocast(family, way, only, monkeypatch):
    only(way)
    monkeypatch.setattr(rows, "MOST_KEPT", 1)
    model, data = tiny_model(family, initializer_range=0.02), token_rows("sft", 5)
    expected = loss_and_gradient(model, data)[1]
    _, gradient, forwards = first_step("sft", data, model, bf16=True)
    assert forwards.layouts == {"tree"}
    assert gap(gradient, expected) < 5 * torch.finfo(torch.bfloat16).eps


@slow
@pytest.mark.parametrize(("way", "fsdp"), [("branches", False), ("branches", True), ("paths", True)])
def test_on_two_processes(way, fsdp, only, monkeypatch):
    only(way)
    monkeypatch.setattr(rows, "MOST_KEPT", 1)
    model, data = tiny_model("qwen3_next"), token_rows("dpo", 7)

    def train(_):
        watcher = GradientWatcher()
        options = {"global_batch_size": 6, "learning_rate": 0.0, "fsdp": fsdp, "gradient_checkpointing": fsdp}
        run = trainer("dpo", data, copy.deepcopy(model), callbacks=[watcher], **options)
        forwards = ForwardWatcher(run.model)
        run.train()
        return watcher.gradients, forwards.layouts

    expected = [loss_and_gradient(model, it, model)[1] for it in (data[:6], data[6:])]  # one rank has no pair there
    for gradients, layouts in values(2, train):
        assert layouts == {"tree"}
        assert max(gap(*it) for it in zip(gradients, expected, strict=True)) < 1e-5


def test_a_run_that_was_padded_may_resume_on_the_tree_with_its_reference(monkeypatch):
    def run(**options):
        data, model = token_rows("dpo", 4), tiny_model("lfm2")
        return trainer(
            "dpo", data, model, per_device_train_batch_size=2, save_strategy="steps", save_steps=1, **options
        )

    with monkeypatch.context() as earlier:
        earlier.setattr(switching, "mixers_of", lambda _: {})
        forwards = ForwardWatcher((first := run(callbacks=[StopAt(1)])).model)
        first.train()
        assert forwards.layouts == {"padded"}
    with monkeypatch.context() as later:
        forwards = ForwardWatcher((resumed := run(layout="tree")).model)
        later.setattr(reference_scores, "_log_probs", None)  # the cache has all of them
        resumed.train(resume_from_checkpoint=True)
    assert (forwards.layouts, len(forwards.calls)) == ({"tree"}, 1)
    (whole := run(overwrite_output_dir=True)).train()
    assert gap(flat_weights(resumed.model), flat_weights(whole.model)) < 1e-6


@pytest.mark.parametrize("objective", ["sft", pytest.param("dpo", marks=slow)])
def test_a_run_that_was_padded_stays_so_and_keeps_its_dropout_draws(objective, monkeypatch):
    def weights(stop, resumes=False, **options):
        adapter = LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.5)
        options |= {"per_device_train_batch_size": 2, "save_strategy": "steps", "save_steps": 1}
        options |= {"peft_config": adapter, "callbacks": [StopAt(stop)]}
        options |= {"disable_dropout": False} if objective == "dpo" else {}
        run = trainer(objective, token_rows(objective, 6), tiny_model("lfm2"), **options)
        run.train(resume_from_checkpoint=resumes)
        return flat_weights(run.model)

    with monkeypatch.context() as earlier:
        earlier.setattr(switching, "mixers_of", lambda _: {})
        weights(1)
    weights(2, resumes=True)
    assert torch.equal(weights(3, resumes=True), weights(3, layout="padded", overwrite_output_dir=True))


@slow
@pytest.mark.parametrize("method", ["KTO", "Reward", "Distillation"])
def test_other_methods_take_the_step_that_they_take_on_padded_rows(method):
    def gradient(layout):
        model, more, watcher = tiny_model("qwen3_5_text"), {}, GradientWatcher()
        if method == "Reward":
            model.config.num_labels = 1
            model = AutoModelForSequenceClassification.from_config(model.config)
        else:
            more = {"ref_model" if method == "KTO" else "teacher_model": tiny_model("nemotron_h")}
        options = PLAIN | {"layout": layout, "per_device_train_batch_size": 8, "max_steps": 1}
        args = getattr(truestep, f"{method}Config")("out", **options)
        more |= {"train_dataset": text.rows("completion" if method == "Distillation" else "pair", 4)}
        more |= {"processing_class": text.tokenizer(), "callbacks": [watcher]}
        getattr(truestep, f"{method}Trainer")(model, args=args, **more).train()
        return watcher.gradients[0]

    assert gap(gradient("tree"), gradient("padded")) <= 1e-5
