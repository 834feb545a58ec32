"""The parts of accelerate's `Accelerator` that scripts use, over truestep's own processes."""

from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import NoReturn

from torch import nn

from truestep.config.derived import ProcessState
from truestep.config.training import RunArguments
from truestep.distributed.joining import join
from truestep.distributed.launch import launch_refusals
from truestep.errors import InputError
from truestep.models.parts import uncompiled


class Accelerator(ProcessState):
    def __init__(self, args: RunArguments, *, in_shards: bool) -> None:
        super().__init__(args)
        self.state = SimpleNamespace(fsdp_plugin=_FsdpPlugin() if in_shards else None, deepspeed_plugin=None)

    def unwrap_model(
        self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True
    ) -> nn.Module:
        """Return the model, if asked without `torch.compile`'s wrapper. truestep adds no other."""
        return model if keep_torch_compile else uncompiled(model)

    def __getattr__(self, name: str) -> NoReturn:
        hint = ""
        if name.startswith(("gather", "reduce", "pad_across")):
            hint = " Processes take unequal numbers of micro-batches, so return metrics in a LossReport instead."
        raise AttributeError(f"truestep does not run on accelerate, and its `accelerator` has no {name!r}.{hint}")


class _FsdpPlugin:
    def set_state_dict_type(self, state_dict_type: object = "FULL_STATE_DICT") -> None:
        """Accept a script's request to save the whole model, which is what is saved anyway."""
        if "FULL_STATE_DICT" not in str(state_dict_type):
            raise InputError(f"{state_dict_type} is not supported: `save_model` always writes the whole model.")


def enable_accelerates_logger(args: RunArguments) -> None:
    """Set accelerate up, as making transformers' settings does. Its logger, which scripts use, raises otherwise."""
    if any(launch_refusals()):  # which a trainer raises, in clearer words than accelerate's
        return
    if find_spec("accelerate") and not (state := import_module("accelerate").PartialState)._shared_state:
        join(args.ddp_timeout)  # first, so that accelerate finds truestep's process group and starts none
        state(cpu=args.device.type == "cpu")
