"""The first job: what the machine has and can do, and the models that the other jobs load."""

import platform
from importlib import import_module, metadata

import torch
from arithmetic import matmul_rate
from random_model import numeral_tokenizer, read_config, save_random_model

from gpu_check.shapes import TOKENS

_LIBRARIES = {"torch", "triton", "transformers", "huggingface_hub", "peft", "accelerate", "trl", "datasets", "pyarrow"}
SHALLOW_LAYERS = 2


def teacher_of(model):
    """The folder of a model of the same size, with other weights."""
    return f"{model}-teacher"


def prepare(report, config_file, model, shallow_model, needs_gpu):
    device = "cuda" if needs_gpu or torch.cuda.is_available() else "cpu"
    found = {str(it.name).lower().replace("-", "_"): it for it in reversed(list(metadata.distributions()))}
    versions = {name: found[name].version for name in sorted(_LIBRARIES & found.keys())}
    report(device=device, versions={"python": platform.python_version()} | versions)
    if device == "cuda":
        properties = torch.cuda.get_device_properties(0)
        report(device_name=properties.name, memory_gb=properties.total_memory / 2**30)
    report(matmul_rate=matmul_rate(device, torch.bfloat16))

    tokenizer = numeral_tokenizer(TOKENS.stop)
    save_random_model(read_config(config_file), tokenizer, model, device)
    save_random_model(read_config(config_file), tokenizer, teacher_of(model), device, seed=1)
    save_random_model(read_config(config_file, num_hidden_layers=SHALLOW_LAYERS), tokenizer, shallow_model, device)
    try:
        for method in ("sft", "dpo"):
            import_module(f"trl.trainer.{method}_trainer")
        report(peer="trl")
    except Exception as error:  # whatever it is, the plain loop can still stand in
        report(peer="plain", why_not_trl=f"{type(error).__name__}: {error}")
