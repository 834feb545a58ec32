"""Short ways to build trainers and to watch them from outside."""

import copy
import inspect
from pathlib import Path

import torch
import transformers
from transformers import TrainerCallback

from support.models import tiny_model
from support.oracle import flat_gradient
from support.text import tokenizer
from truestep import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer, Trainer, TrainingArguments

# SGD without clipping, because Adam and clipping hide errors of scale.
PLAIN = {
    "optim": "sgd",
    "learning_rate": 0.1,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "num_train_epochs": 1,
    "train_sampling_strategy": "sequential",
    "use_cpu": True,
    "bf16": False,
    "logging_steps": 1,
    "save_strategy": "no",
}
# TRL turns it on unasked, under the name that the installed transformers has for it.
_HAS_NEWER_NAME = "activation_checkpointing" in transformers.TrainingArguments.__dataclass_fields__
NO_CHECKPOINTING = {"activation_checkpointing" if _HAS_NEWER_NAME else "gradient_checkpointing": False}
SHARED_DATA = Path(__file__).parents[3] / "shared" / "data"
_CLASSES = {"sft": (SFTTrainer, SFTConfig), "dpo": (DPOTrainer, DPOConfig), "any": (Trainer, TrainingArguments)}


def trainer(objective, rows, model=None, subclass=None, **options):
    """Options go to the trainer if it takes them, and otherwise to its settings."""
    trainer_class, config_class = _CLASSES[objective]
    arguments = {} if objective == "any" else {"processing_class": tokenizer()}
    arguments |= {name: options.pop(name) for name in inspect.signature(trainer_class).parameters if name in options}
    if model is None and "model_init" not in arguments:
        model = tiny_model()
    args = config_class("out", **(PLAIN | options))
    return (subclass or trainer_class)(model, args=args, train_dataset=rows, **arguments)


def history(finished, key="loss"):
    return [row[key] for row in finished.state.log_history if key in row]


class GradientWatcher(TrainerCallback):
    def __init__(self):
        self.gradients = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.gradients.append(flat_gradient(model))


class ForwardWatcher:
    """Records the inputs of a model's forward passes with gradients, which leaves out those as its own reference."""

    def __init__(self, model):
        self.calls = []
        model.register_forward_pre_hook(self._see, with_kwargs=True)

    def _see(self, _, __, inputs):
        if torch.is_grad_enabled():
            self.calls.append(inputs)

    @property
    def sizes(self):
        return [inputs["input_ids"].numel() for inputs in self.calls]

    @property
    def layouts(self):
        return {
            "tree" if "tree_pattern" in inputs else "packed" if "position_ids" in inputs else "padded"
            for inputs in self.calls
        }


def first_step(objective, rows, model, **options):
    """The loss and gradient of one step over all the rows, taken by a copy of the model, and its forward passes."""
    watcher = GradientWatcher()
    options = {"per_device_train_batch_size": len(rows), "max_steps": 1, **options}
    run = trainer(objective, rows, copy.deepcopy(model), callbacks=[watcher], **options)
    forwards = ForwardWatcher(run.model)
    run.train()
    return history(run)[0], watcher.gradients[0], forwards


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step
