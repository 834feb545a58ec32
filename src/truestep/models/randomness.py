"""Random numbers for a side job, which leave those of training as they were."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded(*seeds: int) -> Iterator[None]:
    """Python's, NumPy's and torch's generators on the CPU, which are those that data is prepared with."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    np.random.seed(seeds)
    random.seed(int(np.random.randint(2**31)))
    torch.default_generator.manual_seed(int(np.random.randint(2**31)))
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


@contextmanager
def isolated(device: torch.device, seed: int = 0) -> Iterator[None]:
    """As `seeded`, and the accelerator's generator is put back too."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type), seeded(seed):
        yield
