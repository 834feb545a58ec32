"""An optimizer's tensors come back exactly, however many ranks wrote and read them."""

import warnings
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from support.processes import values
from truestep.distributed.base import ALONE
from truestep.distributed.joining import join
from truestep.parallel.storage import load_tensors, save_tensors
from truestep.parallel.tensors import is_sharded, whole

OF_WEIGHTS = {
    "uneven": torch.arange(21.0).view(7, 3),
    "one row, so that two ranks have none": torch.arange(4.0).view(1, 4).bfloat16(),
    "bytes": torch.arange(5, dtype=torch.uint8),
}
OTHERS = {"step": torch.tensor(3.0), "factor": torch.arange(7.0).view(7, 1), "empty": torch.zeros(0, 2)}


def placed(size):
    mesh = init_device_mesh("cpu", (join().size,)) if size > 1 else None
    return {name: distribute_tensor(it, mesh, [Shard(0)]) if mesh else it for name, it in OF_WEIGHTS.items()}


@pytest.mark.parametrize(("writers", "readers"), [(1, 3), (3, 1), (3, 2), (2, 3)])
def test_tensors_load_on_another_number_of_ranks(writers, readers):
    def write(_):
        weights = placed(writers)
        save_tensors(weights | OTHERS, weights.get, Path(), join())
        join().gather("the end")

    def read(_):
        weights = placed(readers)
        with warnings.catch_warnings(action="error"):
            found = load_tensors(Path(), lambda name: weights.get(name, weights["uneven"]))
        assert {name for name, it in found.items() if is_sharded(it)} == (set(OF_WEIGHTS) if readers > 1 else set())
        torch.testing.assert_close({name: whole(it) for name, it in found.items()}, OF_WEIGHTS | OTHERS, rtol=0, atol=0)
        join().gather("the end")

    values(writers, write)
    values(readers, read)


def test_an_optimizer_without_state():
    save_tensors({}, {}.get, Path(), ALONE)
    assert load_tensors(Path(), {}.get) == {}
