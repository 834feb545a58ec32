"""What the tests on a GPU share."""

import pytest
import torch

from support.oracle import gap, loss_and_gradient
from support.runs import first_step

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
IN_BF16 = {"use_cpu": False, "bf16": True}


def assert_as_close_as_bf16_is(objective, rows, model, **options):
    """To the plain computation's gradient in fp32, beside that of the plain computation under autocast."""
    found = first_step(objective, rows, model, **IN_BF16 | options)[1]
    model.config._attn_implementation = "eager"  # SDPA would leave out a soft cap
    reference = model if objective == "dpo" else None
    expected = loss_and_gradient(model, rows, reference)[1]
    with torch.autocast("cpu", torch.bfloat16):
        rounded = loss_and_gradient(model, rows, reference)[1]
    assert gap(found, expected) < 2 * gap(rounded, expected)
