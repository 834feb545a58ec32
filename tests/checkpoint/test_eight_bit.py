"""The state of 8-bit Adam is stored with the other tensors, and still found where a release stored it."""

import runpy
from pathlib import Path

import torch
from safetensors.torch import load_file

from support.models import tiny_model
from support.oracle import flat_weights, gap
from support.runs import trainer as tiny_trainer
from support.text import token_rows
from truestep.nested import map_tensors

RELEASED = Path(__file__).parent / "release-ee0bf44"
trainer = runpy.run_path(str(RELEASED / "write.py"))["trainer"]


def pickled_tensors(checkpoint):
    found = []
    map_tensors(found.append, torch.load(Path(checkpoint, "training.pt"), weights_only=True)["optimizer"])
    return found


def test_no_tensor_of_the_optimizer_is_pickled():
    tiny_trainer(
        "sft", token_rows("sft", 2), tiny_model(intermediate_size=128), optim="adamw_8bit", save_strategy="epoch"
    ).train()
    assert load_file("out/checkpoint-1/optimizer/whole.safetensors")["lm_head.weight:state1"].dtype == torch.uint8
    assert not pickled_tensors("out/checkpoint-1")


def test_a_checkpoint_with_the_state_in_training_pt_resumes():
    assert pickled_tensors(RELEASED / "checkpoint-2")
    unbroken, resumed = trainer("unbroken"), trainer("resumed")
    first = flat_weights(unbroken.model)
    unbroken.train()
    resumed.train(RELEASED / "checkpoint-2")
    assert gap(flat_weights(resumed.model) - first, flat_weights(unbroken.model) - first) < 1e-5
