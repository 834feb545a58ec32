"""Finding, loading and probing the teacher. It is never trained and never saved."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel

from truestep.config.distillation import ONE_TEACHER, DistillationConfig
from truestep.distributed.base import Processes
from truestep.errors import InputError
from truestep.models.adapters import virtual_tokens
from truestep.models.frozen import frozen_weights, hold_in_bf16, store_compactly
from truestep.models.loading import ModelSource
from truestep.models.options import loading_options
from truestep.models.precision import Precision
from truestep.parallel.placing import between_steps
from truestep.parallel.tensors import quick_digests
from truestep.scoring.reference.identity import fingerprint

log = logging.getLogger(__name__)


def teacher_source(given: object, args: DistillationConfig, device: torch.device) -> ModelSource:
    """Read the config of the teacher that the trainer was `given`, or else of the one that the settings name."""
    named = args.teacher_model_name_or_path
    if isinstance(given, Mapping):
        raise InputError(f"A mapping as teacher_model is not supported: {ONE_TEACHER}.")
    if given is None and not named:
        raise InputError("There is no teacher. Pass teacher_model, or set teacher_model_name_or_path.")
    if given is not None and named and named != (os.fspath(given) if isinstance(given, os.PathLike) else given):
        log.info("teacher_model_name_or_path has no effect: the trainer was given a teacher_model.")

    options = loading_options(args.teacher_model_init_kwargs, args, None, device)
    if revision := args.teacher_model_revision:
        if options.get("revision") not in (None, revision):
            raise InputError("teacher_model_init_kwargs has another revision than teacher_model_revision. Give one.")
        options["revision"] = revision
    if isinstance(given, nn.Module) and any(it is not None for it in options.values()):
        setting = "teacher_model_revision" if revision else "teacher_model_init_kwargs"
        raise InputError(f"{setting} is set, but teacher_model is loaded already. Pass its name, or unset it.")
    source = ModelSource(named if given is None else given, "teacher_model", options, args.trust_remote_code)
    if not source.is_loaded and Path(source.name).resolve() == args._folder.resolve():
        raise InputError("output_dir is the folder of teacher_model, which the student would replace. Choose another.")
    source.is_whole &= source.adapter is not None  # it needs no vision tower
    return source


def load_teacher(source: ModelSource, precision: Precision, *, in_shards: bool) -> PreTrainedModel:
    """Load the teacher. Unless it has a `dtype`, it is held in bf16 under bf16, and in fp32 where that loses nothing.

    One that is loaded already stays as it is.
    """
    rounds = precision.autocast_dtype == torch.bfloat16 and source.may_be_rounded
    is_compact = source.may_be_rounded and source.config.dtype == torch.bfloat16
    is_compact &= not (precision.autocast_dtype or in_shards or source.adapter)
    # Deferred, or else the allocator would keep the memory of the weights in fp32.
    model = source.load_deferred() if rounds or is_compact or in_shards else source.load()
    if virtual_tokens(model):
        raise InputError("teacher_model has an adapter that adds virtual tokens, which distillation cannot run.")
    if not source.is_loaded:
        model.requires_grad_(False).eval()
    if rounds:
        hold_in_bf16(model, frozen_weights(model))
    elif is_compact:
        store_compactly(model)
    return model


def check_is_apart(teacher: nn.Module, student: nn.Module, *, in_shards: bool) -> None:
    """Refuse a teacher that training would change. Frozen weights may be shared, unless they are to be sharded."""
    shared = set(teacher.parameters()) & set(student.parameters())
    if any(weight.requires_grad for weight in shared):
        raise InputError("teacher_model shares trained weights with model, so it would move. Pass a copy, or its name.")
    if shared and in_shards:
        raise InputError("teacher_model shares weights with model, which fsdp cannot shard twice. Pass a copy of it.")


def fingerprint_of(teacher: PreTrainedModel, processes: Processes) -> str:
    """Identify the teacher by its config and weights, whatever its name, its placement or the run's precision."""
    with between_steps(teacher):  # hashing every byte of a large teacher would take minutes
        digests = quick_digests(dict(teacher.named_parameters(remove_duplicate=False)), processes)
        return fingerprint(teacher, None, processes, digests)
