"""Whatever a user has done to the model, a step has the gradient of the plain computation."""

import copy
from contextlib import ExitStack

import pytest
import torch
from peft import AdaLoraConfig, IA3Config, LoHaConfig, LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional
from torch.utils.data import IterableDataset
from transformers import AutoConfig, AutoModelForCausalLM, TrainerCallback

from support.models import tiny_model
from support.oracle import dpo_loss, flat_gradient, gap, loss_and_gradient, sft_loss
from support.processes import outcomes, values
from support.runs import ForwardWatcher, GradientWatcher, history, trainer
from support.text import token_rows
from truestep import InputError
from truestep.models.precision import Precision
from truestep.scoring.mixers import switching
from truestep.scoring.probe import probe

ROWS, PAIRS = token_rows("sft", 4), token_rows("dpo", 4)
CPU = Precision(torch.device("cpu"))


class At(TrainerCallback):
    """Changes the model as a step begins."""

    def __init__(self, step, change):
        self.step, self.change = step, change

    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step + 1 == self.step:
            self.change(model)


def built(model, objective="sft", **options):
    """A trainer that does not move the weights, so that each step has the same oracle, and its gradients."""
    watcher, rows = GradientWatcher(), ROWS if objective == "sft" else PAIRS
    callbacks = [*options.pop("callbacks", ()), watcher]
    options = {"per_device_train_batch_size": 4, "max_steps": 1, "learning_rate": 0.0} | options
    return trainer(objective, rows, model, callbacks=callbacks, **options), watcher.gradients


def trained(model, objective="sft", **options):
    run, gradients = built(model, objective, **options)
    run.train()
    return gradients


def plain(model, loss=lambda it: sft_loss(it, ROWS)):
    """The gradient in training mode, a sequence at a time. It takes no copy, whose hooks would be on the original."""
    loss(model.train()).backward()
    gradient = flat_gradient(model)
    model.eval().zero_grad()
    return gradient


def own_loss(model):
    """The model's own loss, for each row alone and weighted by its labels."""
    counts = [sum(label != -100 for label in row["labels"]) for row in ROWS]
    losses = [model(**{name: torch.tensor([it]) for name, it in row.items()})["loss"] for row in ROWS]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def subclassed(forward, family="llama"):
    """A model whose `forward` is `forward(self, usual_forward, **inputs)`."""
    model = tiny_model(family)

    class Subclass(type(model)):
        def forward(self, input_ids=None, attention_mask=None, labels=None, **more):
            return forward(
                self, super().forward, input_ids=input_ids, attention_mask=attention_mask, labels=labels, **more
            )

    model.__class__ = Subclass
    return model


def warnings_in(caplog):
    return [it.getMessage() for it in caplog.records if it.name.startswith("truestep") and it.levelname == "WARNING"]


def halve_logits(_, __, output):
    output.logits = output.logits / 2


def steer_the_last(_, __, states):
    return torch.cat([states[:, :-1], states[:, -1:] + 0.5], dim=1)


def steer_late_tokens(_, __, states):
    states[:, 12:] += 0.5


def double_through_data(_, __, logits):
    logits.data[:, ::2] *= 2


def patch_forward(model):
    block = model.model.layers[0].mlp
    block.forward = lambda states: type(block).forward(block, states + states.cumsum(dim=1) / 4)


def on_every_module(model):
    def hook(module, _, states):
        return states - states.mean(dim=1, keepdim=True) if module is model.model.layers[1].mlp.act_fn else None

    return nn.modules.module.register_module_forward_hook(hook)


def clamp_gradients(_, gradients):
    return (gradients[0].clamp(-1e-3, 1e-3),)


CHANGES = {
    "halved logits": lambda it: it.register_forward_hook(halve_logits),
    "the head's input": lambda it: it.lm_head.register_forward_pre_hook(lambda _, given: (2 * given[0],)),
    "the head's data": lambda it: it.lm_head.register_forward_hook(double_through_data),
    "late tokens": lambda it: it.model.layers[0].mlp.register_forward_hook(steer_late_tokens),
    "the mean": lambda it: it.model.norm.register_forward_hook(lambda _, __, x: x - x.mean(dim=1, keepdim=True)),
    "training only": lambda it: it.model.norm.register_forward_hook(
        lambda m, _, x: x.cumsum(1) if m.training else None
    ),
    "backward": lambda it: it.model.layers[1].mlp.register_full_backward_pre_hook(clamp_gradients),
    "global": on_every_module,
    "forward": patch_forward,
    "the config": lambda it: setattr(it.config, "logits_scaling", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_is_honoured_from_the_step_at_which_it_is_made(change):
    model = tiny_model("granite" if change == "the config" else "llama")
    before = plain(model)
    with ExitStack() as hooks:
        callback = At(2, lambda it: (handle := CHANGES[change](it)) and hooks.enter_context(handle))
        first, second = trained(model, callbacks=[callback], max_steps=2)
        after = plain(model)
    assert gap(after, before) > 0.01
    assert max(gap(first, before), gap(second, after)) < 1e-5


@pytest.mark.parametrize(("change", "is_built"), [("halved logits", True), ("the head's input", False)])
def test_a_hook_is_honoured_in_evaluation_and_in_training(change, is_built, said):
    model = tiny_model()
    if not is_built:
        CHANGES[change](model)
    run, gradients = built(model, compute_metrics=(lambda _: {}) if is_built else None)
    if is_built:
        CHANGES[change](model)
    assert run.evaluate(ROWS)["eval_loss"] == pytest.approx(sft_loss(model, ROWS).item(), rel=1e-5)
    run.train()
    assert gap(gradients[0], plain(model)) < 1e-5
    assert ("hook halve_logits on the model" if change == "halved logits" else "hook <lambda> on lm_head") in said()


def test_the_tree_comes_back_when_a_hook_is_removed():
    model = tiny_model()
    handle = model.model.layers[0].mlp.register_forward_hook(steer_the_last)
    hooked = plain(model)
    run, gradients = built(model, callbacks=[At(2, lambda _: handle.remove())], max_steps=2)
    forwards = ForwardWatcher(model)
    run.train()
    assert ["tree_pattern" in it for it in forwards.calls] == [False] * 4 + [True]
    assert max(gap(gradients[0], hooked), gap(gradients[1], plain(model))) < 1e-5


def test_a_stream_that_runs_once_loses_no_row_to_a_later_probe():
    class Once(IterableDataset):
        def __iter__(self):
            return left

    rows, model, watcher = token_rows("sft", 40), tiny_model(), GradientWatcher()
    left = iter(rows)
    options = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.0}
    trainer("sft", Once(), model, callbacks=[At(1, patch_forward), watcher], **options).train()
    assert gap(watcher.gradients[1], plain(model, lambda it: sft_loss(it, rows[4:8]))) < 1e-5


def project_out(_, __, states):
    direction = functional.normalize(torch.arange(32.0), dim=0).to(states)
    return states - (states @ direction)[..., None] * direction


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("hook", "layout"),
    [
        (project_out, "tree"),
        (lambda _, __, states: states + 0.5, "tree"),
        (lambda _, __, states: states + 0.5 * (torch.arange(states.shape[1]) < 300)[:, None].to(states), "alone"),
        (lambda _, __, states: states + states.mean(dim=1, keepdim=True) / 20, "alone"),
        (lambda _, __, states: states + 0 * states.cumsum(dim=1), "alone"),  # as it is before a warm-up
    ],
)
def test_only_a_hook_that_is_shown_to_treat_each_token_by_itself_keeps_the_tree(hook, layout, dtype):
    model = tiny_model(initializer_range=0.02).to(dtype)
    model.model.norm.register_forward_hook(hook)
    assert probe(model, CPU, "auto").planner.layout == layout


@pytest.mark.parametrize(("pool", "is_in_chunks"), [(torch.tanh, True), (lambda it: it.cumsum(1), False)])
def test_a_head_of_the_users_runs_in_chunks_only_if_it_treats_each_token_by_itself(pool, is_in_chunks, said):
    model = tiny_model()
    model.lm_head = nn.Sequential(Pooling(nn.Identity(), pool), model.lm_head)
    assert gap(trained(model)[0], plain(model)) < 1e-5
    assert ("with the code of its head, makes its logits in a way" in said()) != is_in_chunks


def test_a_layout_that_is_asked_for_is_measured_with_the_hooks():
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, states: states + 0.5)
    assert gap(trained(model, layout="tree")[0], plain(model)) < 1e-5
    model.model.layers[1].mlp.register_forward_hook(steer_late_tokens)
    with pytest.raises(InputError, match="layout='tree' does not suit"):
        built(model, layout="tree")


def test_hooks_that_only_watch_cost_neither_the_tree_nor_a_warning(said, caplog):
    def watch(model):
        model.register_forward_hook(lambda _, __, output: seen.append(output.logits.norm()) or output)
        model.lm_head.register_forward_pre_hook(lambda _, given: given)
        model.model.norm.register_forward_hook(lambda _, __, states: states.retain_grad())
        model.model.layers[0].mlp.register_full_backward_hook(lambda _, __, gradients: seen.append(gradients[0].norm()))

    seen, model = [], tiny_model("gemma2")
    expected, forwards = plain(model), ForwardWatcher(model)
    gradients = trained(model, callbacks=[At(2, watch)], max_steps=2)
    assert gap(gradients[1], expected) < 1e-5
    assert (forwards.layouts, said().count("Layout of"), warnings_in(caplog)) == ({"tree"}, 1, [])


@pytest.mark.parametrize("where", ["model.layers.0.mlp", ""])
def test_a_hook_that_watches_at_first_is_honoured_once_it_acts(where, said):
    def hook(module, inputs, output):
        if is_on:
            (steer_late_tokens if where else halve_logits)(module, inputs, output)

    is_on, model = [], tiny_model()
    model.get_submodule(where).register_forward_hook(hook)
    gradients = trained(model, callbacks=[At(2, is_on.append)], max_steps=2)
    assert gap(gradients[1], plain(model)) < 1e-5 < 0.01 < gap(gradients[0], plain(model))
    assert said().count("has begun to change tensors") == 1


def test_a_hook_that_clamps_a_tensors_gradient_is_named_and_then_honoured(said):
    def hook(_, __, states):
        if states.requires_grad:
            states.register_hook(lambda it: it.clamp(-1e-3, 1e-3))

    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(hook)
    assert gap(trained(model, max_steps=2)[1], plain(model)) < 1e-5
    assert "From the next micro-batch on, each sequence runs alone: the hook hook on model.layers.0.mlp" in said()


def with_z_loss(self, usual, labels, **inputs):
    output = usual(labels=labels, **inputs)
    if labels is not None:
        output.loss = output.loss + self.z * output.logits[:, :-1][labels[:, 1:] != -100].logsumexp(-1).square().mean()
    return output


def weighting_a_rare_token(self, usual, labels, **inputs):
    output, weights = usual(**inputs), torch.ones(400).index_fill(0, torch.tensor([5]), 9.0)
    if labels is not None:
        losses = functional.cross_entropy(output.logits[:, :-1].mT, labels[:, 1:], weights, reduction="sum")
        output.loss = losses / (labels[:, 1:] != -100).sum()
        return {"loss": output.loss, "logits": output.logits}
    return output


def double_the_loss(_, __, output):
    if output.loss is not None:
        output.loss *= 2


def smoothed(logits, labels, **_):
    return functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], label_smoothing=0.3)


@pytest.mark.parametrize("source", ["z-loss", "warmed up", "rare token", "loss_function", "hook", "AdaLoRA"])
def test_a_models_own_loss_is_trained(source, said):
    forwards = {"z-loss": with_z_loss, "warmed up": with_z_loss, "rare token": weighting_a_rare_token}
    model = subclassed(forwards[source]) if source in forwards else tiny_model()
    model.z = 0.1 if source == "z-loss" else 0.0
    if source == "AdaLoRA":
        model = get_peft_model(model, AdaLoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], total_step=9))
    changes = {
        "warmed up": lambda it: setattr(it, "z", 0.1),
        "loss_function": lambda it: setattr(it, "loss_function", smoothed),
        "hook": lambda it: it.register_forward_hook(double_the_loss),
    }
    run, gradients = built(model, callbacks=[At(2, changes.get(source, id))], max_steps=2)
    run.train()
    assert gap(gradients[1], plain(model, own_loss)) < 1e-5 < 0.01 < gap(gradients[1], plain(model))
    assert run.evaluate(ROWS)["eval_loss"] == pytest.approx(own_loss(model).item(), rel=1e-5)
    assert "padded rows with whole logits, for the model's own loss" in said()


def test_a_models_own_loss_is_named_where_it_cannot_be_trained(said):
    model = subclassed(with_z_loss)
    model.z = 0.1
    with pytest.raises(InputError, match=r"layout='tree' cannot be used with the model's own loss \(the code of Subcl"):
        built(model, layout="tree")
    trained(model, loss_type="dft")
    trained(model, "dpo")
    assert said().count("The model has a loss of its own (the code of Subclass), which is not trained") == 2


def by_token(self, usual, input_ids, **inputs):
    output = usual(input_ids=input_ids, **inputs)
    output.logits = output.logits * torch.where(input_ids == 5, 2.0, 1.0)[..., None]
    return output


def by_place(self, usual, **inputs):
    output = usual(**inputs)
    output.logits[:, 12:] *= 2
    return output


def after_a_token(self, usual, input_ids, **inputs):
    has_come = (input_ids == 5).cumsum(dim=1) > 0
    return usual(inputs_embeds=self.model.embed_tokens(input_ids) + has_come[..., None] / 4, **inputs)


def with_a_temperature(self, usual, **inputs):
    output = usual(**inputs)
    output.logits = output.logits / self.temperature
    return output


def in_training(self, usual, input_ids, **inputs):
    embedded = self.model.embed_tokens(input_ids)
    return usual(inputs_embeds=embedded.cumsum(dim=1) if self.training else embedded, **inputs)


@pytest.mark.parametrize(
    ("forward", "layout"),
    [
        (by_token, "tree"),
        (by_place, "padded"),
        (after_a_token, "padded"),
        (with_a_temperature, "tree"),
        (in_training, "padded"),
    ],
)
def test_a_subclass_gets_the_fastest_layout_that_is_exact(forward, layout, said):
    model = subclassed(forward)
    model.temperature = nn.Parameter(torch.tensor(1.0))
    assert gap(trained(model)[0], plain(model)) < 1e-5
    assert f"Layout of the model: {layout}" in said()


@pytest.mark.parametrize("family", ["gemma2", "mixtral"])
def test_a_subclass_that_changes_nothing_loses_nothing(family, said, caplog):
    model = subclassed(lambda _, usual, **inputs: usual(**inputs), family)
    assert gap(trained(model)[0], loss_and_gradient(model, ROWS)[1]) < 1e-5
    assert ("Layout of the model: tree." in said(), "padded" in said(), warnings_in(caplog)) == (True, False, [])


@pytest.mark.parametrize(("objective", "invocation"), [("sft", [5, 6]), ("dpo", [6]), ("sft", [0])])
def test_alora_applies_from_its_invocation_in_each_sequence(objective, invocation, said):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj", "up_proj"], alora_invocation_tokens=invocation)
    model = get_peft_model(tiny_model(), config)
    if invocation == [0]:
        assert probe(model, CPU, "auto").planner.layout == "alone"
        return
    reference = copy.deepcopy(model)
    expected = plain(model) if objective == "sft" else plain(model, lambda it: dpo_loss(it, reference, PAIRS))
    assert gap(trained(model, objective)[0], expected) < 1e-5
    assert "padded (not tree, as aLoRA looks for its invocation tokens once in a row" in said()


class Pooling(nn.Module):
    """An adapter that starts as a no-op, and reads other tokens."""

    def __init__(self, block, pool):
        super().__init__()
        self.block, self.pool, self.up = block, pool, nn.Parameter(torch.zeros(32, 32))

    def forward(self, states):
        return self.block(states) + self.pool(states) @ self.up


@pytest.mark.parametrize(("pool", "is_frozen"), [(lambda it: it.cumsum(1), True), (lambda it: it.mean(1, True), False)])
def test_an_adapter_that_starts_as_a_no_op_is_probed_as_if_trained(pool, is_frozen):
    model = tiny_model()
    adapter = model.model.layers[0].mlp = Pooling(model.model.layers[0].mlp, pool)
    adapter.up.requires_grad_(not is_frozen)
    gradients = trained(model, callbacks=[At(2, lambda _: adapter.up.requires_grad_())], max_steps=2)
    assert not adapter.up.any()
    assert gap(gradients[1], plain(model)) < 1e-5


@pytest.mark.parametrize(
    "config", [LoraConfig(use_dora=True), IA3Config(target_modules=["v_proj", "up_proj"], feedforward_modules=[])]
)
def test_adapters_that_treat_tokens_alike_keep_the_tree(config, said, caplog):
    model = get_peft_model(tiny_model(), config)
    assert gap(trained(model)[0], plain(model)) < 1e-5
    assert ("Layout of the model: tree." in said(), warnings_in(caplog)) == (True, [])


def with_dropout(self, usual, input_ids, **inputs):
    return usual(inputs_embeds=functional.dropout(self.model.embed_tokens(input_ids), 0.5, self.training), **inputs)


def with_noise(self, usual, input_ids, **inputs):
    embedded = self.model.embed_tokens(input_ids)
    return usual(inputs_embeds=embedded + self.training * torch.randn_like(embedded), **inputs)


def test_dropout_that_is_written_as_a_function_is_turned_off_where_dropout_is(caplog, said):
    run, gradients = built(subclassed(with_dropout), "dpo")
    assert all(row["same"] for row in run.verify())
    run.train()
    assert gap(gradients[0], loss_and_gradient(tiny_model(), PAIRS, tiny_model())[1]) < 1e-5
    assert ("Layout of the model: tree." in said(), warnings_in(caplog)) == (True, [])


def test_verify_names_what_is_random_in_training_mode(said, capsys):
    run = built(tiny_model("phimoe", router_jitter_noise=0.2, num_local_experts=4, sliding_window=None))[0]
    run.verify()
    assert "In training mode router_jitter_noise=0.2 makes the model random: two plain passes differ by" in said()
    assert capsys.readouterr().out.count("same*") == 3
    run.train()
    assert "router_jitter_noise=0.2 makes training random" in said()
    built(subclassed(with_noise))[0].verify()
    assert "as its layers draw random numbers in training mode" in said()
    assert "So the step is compared in eval mode" in said()


_HYBRIDS = {
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4, "use_mamba_kernels": False},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"], "moe_intermediate_size": 16}
    | dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "shared_expert_intermediate_size"], 8)
    | dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}


def hybrid(family):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "vocab_size": 400}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, initializer_range=0.02, router_aux_loss_coef=0.0, **sizes, **_HYBRIDS[family])
    return AutoModelForCausalLM.from_config(config).bfloat16().eval()


@pytest.mark.parametrize("family", _HYBRIDS)
@pytest.mark.parametrize("layout", ["tree", "padded"])
def test_a_leak_beside_experts_is_caught_in_bf16(family, layout, said, monkeypatch):
    if layout == "padded":  # as with a mixer of a kind that is not found
        monkeypatch.setattr(switching, "mixers_of", lambda _: {})
    model, watcher = hybrid(family), GradientWatcher()
    rows = [{"input_ids": [10 + it, 50 + it, 90 + it], "labels": [-100, 50 + it, 90 + it]} for it in range(6)]
    expected = plain(model, lambda it: sft_loss(it, rows))
    trainer("sft", rows, model, callbacks=[watcher], max_steps=1, per_device_train_batch_size=6).train()
    ends = [it.numel() for it in model.parameters()]
    gaps = [
        gap(*both) for both in zip(watcher.gradients[0].split(ends), expected.split(ends), strict=True) if both[1].any()
    ]
    assert max(gaps) < 0.1  # for each weight, as those that leak have small gradients
    # Jamba's scan is not one that goes by branch, and the probe must see that it leaks there.
    on_the_tree = f"tree (convolutions and scans run along its {'paths' if family == 'jamba' else 'branches'}"
    verdict = on_the_tree if layout == "tree" else "padded (not tree, as sequences would see each other"
    assert f"Layout of the model: {verdict}" in said()


def test_the_rounding_of_experts_is_not_taken_for_a_leak():
    model = tiny_model("mixtral", hidden_size=128, num_hidden_layers=4, initializer_range=0.02).bfloat16()
    assert probe(model, CPU, "auto").planner.layout == "tree"
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())


def scaled_by(model, scale):
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, states: scale * states)
    return model


def hooked(scale):
    return scaled_by(tiny_model(), scale)


def scaling_subclass(scale):
    def forward(self, usual, input_ids, **inputs):
        return usual(inputs_embeds=scale * self.model.embed_tokens(input_ids), **inputs)

    return subclassed(forward)


@pytest.mark.parametrize(("alter", "has_ref_model"), [(hooked, True), (scaling_subclass, False)])
def test_stored_scores_are_not_taken_for_those_of_an_altered_reference(alter, has_ref_model):
    for reference in (alter(2), tiny_model(), alter(3)):
        model = tiny_model(seed=1) if has_ref_model else reference
        expected = dpo_loss(model, reference, PAIRS).item()
        run, _ = built(model, "dpo", ref_model=reference if has_ref_model else None)
        run.train()
        assert history(run) == pytest.approx([expected], rel=1e-5)


@pytest.mark.parametrize("has_ref_model", [False, True])
def test_a_reference_that_is_hooked_after_it_has_scored_scores_again(has_ref_model):
    model = tiny_model()
    reference = tiny_model(seed=1) if has_ref_model else model
    run, _ = built(model, "dpo", ref_model=reference if has_ref_model else None)
    run.evaluate(PAIRS)
    scaled_by(reference, 2)
    run.train()
    assert history(run) == pytest.approx([dpo_loss(model, reference, PAIRS).item()], rel=1e-5)
    unseen = token_rows("dpo", 2, seed=1)
    assert run.evaluate(unseen)["eval_loss"] == pytest.approx(dpo_loss(model, reference, unseen).item(), rel=1e-5)


def test_the_reference_keeps_the_hooks_that_the_model_had_when_training_began():
    def change(model):
        handle.remove()
        model.register_forward_hook(halve_logits)
        patch_forward(model)

    model = tiny_model()
    handle = model.model.layers[0].mlp.register_forward_hook(steer_late_tokens)
    reference = copy.deepcopy(model)
    options = {"max_steps": 2, "per_device_train_batch_size": 2, "precompute_ref_log_probs": False}
    gradients = trained(model, "dpo", callbacks=[At(2, change)], **options)
    assert gap(gradients[1], plain(model, lambda it: dpo_loss(it, reference, PAIRS[2:]))) < 1e-5


@pytest.mark.parametrize("fsdp", [False, True])
def test_all_ranks_follow_a_change_and_one_alone_may_watch(fsdp):
    def train(rank):
        is_on, model = [], tiny_model()
        model.model.layers[0].mlp.register_forward_hook(lambda *it: steer_the_last(*it) if is_on else None)
        watch = At(1, lambda it: rank or it.model.layers[0].register_forward_hook(lambda *_: None))
        callbacks = [watch, At(2, CHANGES["forward"]), At(3, is_on.append)]
        gradients = trained(model, callbacks=callbacks, max_steps=4, per_device_train_batch_size=2, fsdp=fsdp)
        if fsdp:  # where the test for a leak makes a backward pass outside a step
            run = built(hybrid("jamba"), per_device_train_batch_size=2, fsdp=fsdp)[0]
            assert all(weight.requires_grad and weight.grad is None for weight in run.model.parameters())
            forwards = ForwardWatcher(run.model)
            run.train()
            assert forwards.layouts == {"tree"}
        return gradients

    (first, second, third, fourth), model = values(2, train)[0], tiny_model()
    assert gap(first, plain(model)) < 1e-5
    CHANGES["forward"](model)
    assert gap(second, plain(model)) < 1e-5
    model.model.layers[0].mlp.register_forward_hook(steer_the_last)
    assert max(gap(it, plain(model)) for it in ([fourth] if fsdp else [third, fourth])) < 1e-5


def test_a_hook_that_acts_on_one_rank_only_is_named():
    def train(rank):
        trained(tiny_model(), callbacks=[At(1, lambda it: rank and CHANGES["late tokens"](it))], global_batch_size=4)

    assert all("a change to the model's hooks or layers" in str(it.error) for it in outcomes(2, train))


def test_an_adapters_rare_dropout_is_not_taken_for_a_leak(said):
    adapter = LoHaConfig(target_modules=["q_proj", "v_proj"], module_dropout=0.1, task_type="CAUSAL_LM")
    trainer("sft", token_rows("sft", 4), peft_config=adapter)
    assert "Layout of the model: tree." in said()
