"""Random numbers for a side job, which leave those of training as they were."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch


class Draws:
    """Python's, NumPy's and torch's generators on the CPU, which are those that data is prepared with."""

    def __init__(self, *seeds: int) -> None:
        self._seeds = seeds
        self._states: tuple[Any, ...] | None = None

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Goes on from where the last use stopped."""
        outer = _states()
        if self._states:
            _restore(*self._states)
        else:
            np.random.seed(self._seeds)
            random.seed(int(np.random.randint(2**31)))
            torch.default_generator.manual_seed(int(np.random.randint(2**31)))
        try:
            yield
        finally:
            self._states = _states()
            _restore(*outer)


def seeded(*seeds: int) -> AbstractContextManager[None]:
    return Draws(*seeds).resumed()


@contextmanager
def isolated(device: torch.device, seed: int = 0) -> Iterator[None]:
    """As `seeded`, and the accelerator's generator is put back too."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type), seeded(seed):
        yield


def draw_apart(device: torch.device, seed: int, rank: int) -> None:
    """So that the processes' dropout differs. Process 0 draws as a single process would."""
    if rank:
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(int(np.random.SeedSequence((seed, rank)).generate_state(1)[0]))


def _states() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _restore(of_python: Any, of_numpy: Any, of_torch: Any) -> None:
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    torch.set_rng_state(of_torch)
