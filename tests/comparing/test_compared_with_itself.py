"""A trainer that evaluates before it has trained, with no other model as its reference."""

import pytest
from peft import LoraConfig

import truestep
from support.text import rows

slow = pytest.mark.slow
WARNING = "compared with itself"


def built(method, model, settings=(), **given):
    args = getattr(truestep, f"{method}Config")("out", max_steps=1, bf16=False, **dict(settings))
    data = rows("pair", 8)
    return getattr(truestep, f"{method}Trainer")(model, args=args, train_dataset=data, eval_dataset=data[:2], **given)


@pytest.mark.parametrize(
    ("method", "call"),
    [
        ("DPO", "evaluate"),
        *(pytest.param(*it, marks=slow) for it in [("DPO", "predict"), ("KTO", "evaluate"), ("KTO", "predict")]),
    ],
)
def test_it_warns_once(model_folder, said, method, call):
    trainer = built(method, model_folder)
    for _ in range(2):
        getattr(trainer, call)(rows("pair", 2))
    assert said().count(WARNING) == 1


@slow
@pytest.mark.parametrize("case", ["adapter", "same name", "kl"])
def test_so_do_the_like(model_folder, said, case):
    if case == "kl":
        trainer = built("GRPO", model_folder, {"beta": 0.1, "max_completion_length": 2}, reward_funcs="length(2)")
    else:
        trainer = built(
            "DPO", model_folder, **{"peft_config": LoraConfig()} if case == "adapter" else {"ref_model": model_folder}
        )
    trainer.evaluate()
    assert WARNING in said()


@slow
@pytest.mark.parametrize("case", ["another reference", "trained", "changed", "no reference"])
def test_it_is_silent_where_the_figures_mean_something(model_folder, other_folder, said, case):
    given = {"ref_model": other_folder} if case == "another reference" else {}
    trainer = built("ORPO" if case == "no reference" else "DPO", model_folder, {"eval_on_start": True}, **given)
    if case == "trained":
        trainer.train()
    if case == "changed":
        trainer.model.lm_head.weight.data.mul_(2)
    trainer.evaluate()
    assert WARNING not in said()
