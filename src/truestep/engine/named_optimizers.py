"""From `optim`, `optim_args` and `optim_target_modules` to an optimizer's class and its arguments."""

import re
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from truestep.config.optimizers import OPTIMIZERS, optim_options
from truestep.config.training import RunArguments
from truestep.engine.plain_state import with_plain_state
from truestep.errors import InputError, explaining, one_line


def class_and_options(args: RunArguments, model: nn.Module | None = None) -> tuple[type[Optimizer], dict[str, Any]]:
    kind, given = OPTIMIZERS[args.optim], optim_options(args.optim_args)
    options = {"lr": args.learning_rate, **kind.options}
    options |= {name: getattr(args, name) for name in ("weight_decay", "warmup_steps") if name in kind.reads}
    if "adam_epsilon" in kind.reads:
        options["eps"] = args.adam_epsilon
    if "adam_beta1" in kind.reads:
        betas = (args.adam_beta1, args.adam_beta2, *([0.9999] if "ademamix" in args.optim else []))
        options["betas"] = tuple(given.pop(f"beta{number}", it) for number, it in enumerate(betas, 1))
    options |= {name: it for name, it in given.items() if name not in kind.low_rank}
    options |= {name: getattr(torch, str(it), it) for name, it in options.items() if name.endswith("_dtype")}
    if options.get("optim_bits") == 8 and model is not None:
        options["embeddings"] = {it.weight for it in model.modules() if isinstance(it, nn.Embedding)}
    return _imported(args.optim), options


def low_rank_groups(args: RunArguments, model: nn.Module, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Move the weights of `optim_target_modules` into groups whose gradients GaLore or APOLLO projects."""
    linears = ((name, it) for name, it in model.named_modules() if isinstance(it, nn.Linear))
    with explaining("optim_target_modules has a faulty regular expression"):
        targets = {it.weight for name, it in linears if it.weight.requires_grad and _is_target(args, name)}
    if not targets:
        raise InputError(f"optim_target_modules={args.optim_target_modules} names no Linear layer that is trained.")
    given = optim_options(args.optim_args)
    options = {name: given.get(name, it) for name, it in OPTIMIZERS[args.optim].low_rank.items()}
    whole = [group | {"params": [it for it in group["params"] if it not in targets]} for group in groups]
    projected = [group | options | {"params": [it for it in group["params"] if it in targets]} for group in groups]
    return [group for group in whole + projected if group["params"]]


def check_named_optimizer(args: RunArguments) -> None:
    """Import the optimizer, and try any `optim_args` on a dummy."""
    optimizer_class, options = class_and_options(args)
    if args.optim_args:
        with explaining(f"optim={args.optim!r} does not work with these optim_args"):
            optimizer_class([nn.Parameter(torch.zeros(1))], **options)


def _is_target(args: RunArguments, name: str) -> bool:
    patterns = args.optim_target_modules or ()
    return any(it in ("all-linear", "all_linear") or it in name or re.fullmatch(it, name) for it in patterns)


def _imported(optim: str) -> type[Optimizer]:
    kind = OPTIMIZERS[optim]
    module, _, name = kind.path.rpartition(".")
    try:
        return with_plain_state(getattr(import_module(module), name), name, kind.package)
    except (ImportError, AttributeError) as error:
        package = kind.package
        raise InputError(f"optim={optim!r} needs {package}: pip install {package}. ({one_line(error)})") from None
