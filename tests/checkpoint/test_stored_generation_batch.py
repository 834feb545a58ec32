"""A stored generation batch serves its remaining steps in every later release."""

import runpy
from pathlib import Path

import torch
from safetensors.torch import load_file

from support.oracle import gap

RELEASED = Path(__file__).parent / "release-9d31ccf"
trainer = runpy.run_path(str(RELEASED / "write.py"))["trainer"]


def joined(weights):
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


def test_a_run_goes_on_from_the_middle_of_a_stored_generation_batch():
    def total(**_):
        raise AssertionError("The stored completions have their advantages already.")

    (resumed := trainer("resumed", total)).train(RELEASED / "checkpoint-1")
    then, final = (joined(load_file(RELEASED / it)) for it in ("checkpoint-1/model.safetensors", "final.safetensors"))
    assert gap(joined(resumed.model.state_dict()) - then, final - then) < 1e-5
