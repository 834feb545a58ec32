"""How far the gradient of truestep's step is from the plain one: fp32, one sequence at a time, on the same device."""

import torch
from runs import common_settings
from transformers import AutoModelForCausalLM, TrainerCallback

import truestep
from gpu_check.shapes import steps_of
from support.oracle import dpo_loss, sft_loss


def measure(report, model, shape, has_lora, device, precision):
    rows = [row.as_tokens() for row in steps_of(shape, 1)[0]]
    found = {}

    class Watcher(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            found.update({name: weight.grad.clone() for name, weight in _trained(trainer.model).items()})

    settings = common_settings(len(rows), len(rows), device, precision) | {"optim": "sgd", "max_grad_norm": 0}
    args = getattr(truestep, f"{shape.method}Config")("run", **settings)
    trainer = getattr(truestep, f"{shape.method}Trainer")(
        model, args=args, train_dataset=rows, callbacks=[Watcher()], peft_config=_lora() if has_lora else None
    )
    plain = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if has_lora:
        import peft

        plain = peft.get_peft_model(plain, _lora())
        plain.load_state_dict(_trained(trainer.model), strict=False)
    trainer.train()

    expected = _plain_gradient(plain.to(device), rows, shape.method, device, in_bf16=False)
    report(gradient_error=_gap(found, expected))
    if precision == "bf16":
        report(plain_error=_gap(_plain_gradient(plain, rows, shape.method, device, in_bf16=True), expected))


def _lora():
    """With both factors random, as otherwise one of them has no gradient."""
    import peft

    return peft.LoraConfig(r=16, lora_alpha=4, target_modules="all-linear", init_lora_weights=False)


def _trained(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def _plain_gradient(model, rows, method, device, in_bf16):
    model.zero_grad()
    # With its cache, autocast would add up the sequences' gradients in bf16, and flatter truestep.
    with torch.device(device), torch.autocast(device, torch.bfloat16, enabled=in_bf16, cache_enabled=False):
        loss = dpo_loss(model, model, rows) if method == "DPO" else sft_loss(model, rows)
    loss.backward()
    return {name: weight.grad for name, weight in _trained(model).items()}


def _gap(found, expected):
    """‖found - expected‖ / ‖expected‖ over all weights."""
    error = sum((found[name] - it).square().sum().item() for name, it in expected.items())
    return (error / sum(it.square().sum().item() for it in expected.values())) ** 0.5
