"""Random numbers for a side job, drawn so that those of training stay as they were."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch


class Draws:
    """A private stream of Python's, NumPy's and torch's CPU generators, which are those that data is prepared with."""

    def __init__(self, *seeds: int) -> None:
        self._seeds = seeds
        self._states: dict[str, Any] | None = None

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Draw from the stream, from where its last use stopped."""
        with seeded(*self._seeds):
            if self._states:
                set_random_state(self._states)
            try:
                yield
            finally:
                self._states = random_state()


@contextmanager
def seeded(*seeds: int) -> Iterator[None]:
    """Draw on the CPU from these seeds, and then go on as before."""
    outer = random_state()
    np.random.seed(seeds)
    random.seed(int(np.random.randint(2**31)))
    torch.default_generator.manual_seed(int(np.random.randint(2**31)))
    try:
        yield
    finally:
        set_random_state(outer)


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Draw as under `seeded(0)`, and restore the accelerator's generator too."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type), seeded(0):
        yield


def draw_apart(device: torch.device, seed: int, rank: int) -> None:
    """Seed each rank's generator apart, so that their dropout differs. Rank 0 draws as a single process would."""
    if rank:
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(int(np.random.SeedSequence((seed, rank)).generate_state(1)[0]))


def random_state(device: torch.device | None = None) -> dict[str, Any]:
    """Return the generators' states, in tensors and plain values alone, so that they can be stored."""
    kind, keys, *more = cast(tuple[Any, ...], np.random.get_state())
    state = {"python": random.getstate(), "numpy": (kind, keys.tolist(), *more), "cpu": torch.get_rng_state()}
    if device and device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device | None = None) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device and device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
