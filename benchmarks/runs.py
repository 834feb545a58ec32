"""What the timed runs share: the settings that all libraries get alike, and the instruments."""

import resource
import sys
import time

import torch


def common_settings(step_size, micro_batch, device, precision):
    return {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": step_size // micro_batch,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "use_cpu": device == "cpu",
        "bf16": precision == "bf16",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def checkpointing_setting(config_class):
    """Its name, which differs between versions of transformers."""
    is_newer = "activation_checkpointing" in config_class.__dataclass_fields__
    return "activation_checkpointing" if is_newer else "gradient_checkpointing"


def watch_autocast(trainer, device):
    """A set that collects whether autocast is on at each forward pass of the model and of its reference."""
    seen = set()
    for model in filter(None, [trainer.model, getattr(trainer, "ref_model", None)]):
        model.get_input_embeddings().register_forward_pre_hook(lambda *_: seen.add(torch.is_autocast_enabled(device)))
    return seen


def now(device):
    """The time, once the device has done what it was given."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gb(device):
    """The most that this process has held: in tensors on a GPU, and in all on a CPU."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
