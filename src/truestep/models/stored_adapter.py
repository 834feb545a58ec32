"""An adapter in a folder or a hub repository, and how it is put back onto its base."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import find_adapter_config_file

from truestep.errors import InputError, explaining, first_few, one_line
from truestep.models.adapters import importing_quietly, peft, unmatched
from truestep.models.base_files import file_of
from truestep.models.changes import mark, plain_name, tensors_of_base
from truestep.models.deferred import deferred_file
from truestep.models.parts import ends_of

if TYPE_CHECKING:
    from peft import PeftModel

WEIGHTS = "adapter_model.safetensors"
BESIDE = "beside_adapter.safetensors"
BASE_CHANGES = "base_changes.json"
PREFIX = "base_model.model."
"""What PEFT's files put before the name of a tensor in the base."""

_TABLES = ("lm_head", "embed_tokens", "embed_in", "embed_out", "wte", "word_embeddings")
_LABEL_HEADS = ("classifier", "classifier.out_proj", "classification_head.out_proj", "score")


@dataclass
class StoredAdapter:
    name: str
    hub_options: dict[str, Any]
    config: dict[str, Any]

    @classmethod
    def find(cls, name: str, hub_options: dict[str, Any]) -> "StoredAdapter | None":
        try:
            path = find_adapter_config_file(name, **hub_options)
        except (OSError, ValueError):
            return None
        return cls(name, hub_options, _read_json(path)) if path else None

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """Of its tensors, by their names in the base without wrappers."""
        with explaining(f"The weights of the adapter {self.name!r} cannot be read"):
            path = file_of(self.name, WEIGHTS, **self.hub_options)
            weights = (
                deferred_file(Path(path)) if path else peft().load_peft_weights(self.name, "cpu", **self.hub_options)
            )
        return {plain_name(name.removeprefix(PREFIX)): it.shape for name, it in weights.items()}

    @property
    def trained_as(self) -> str | None:
        """The name of the class that it was trained on, if that was recorded."""
        return self._base_changes.get("class") or (self.config.get("auto_mapping") or {}).get("base_model_class")

    @property
    def is_of_a_classifier(self) -> bool:
        return self.config.get("task_type") == "SEQ_CLS" or "ForSequenceClassification" in (self.trained_as or "")

    @property
    def vocabulary(self) -> int:
        """The number of tokens that it has rows for, which may be more than its base has. 0 if it has none."""
        rows = self.config.get("trainable_token_indices") or []
        sizes = [row + 1 for it in (rows.values() if isinstance(rows, dict) else [rows]) for row in it]
        tables = tuple(f"{it}.weight" for it in _TABLES)
        return max([*sizes, *(shape[0] for name, shape in self.shapes.items() if name.endswith(tables))], default=0)

    @property
    def base_options(self) -> dict[str, Any]:
        """What `from_pretrained` needs to give the base the config that was trained with, but for its vocabulary."""
        options = _without_vocabulary(self._base_changes.get("config", {}))
        if "id2label" in options:
            options["id2label"] = {int(number): label for number, label in options["id2label"].items()}
        elif heads := [self.shapes[name] for it in _LABEL_HEADS if (name := f"{it}.weight") in self.shapes]:
            options["num_labels"] = heads[0][0]
        has_head = not options.keys().isdisjoint(("id2label", "num_labels"))
        return options | ({"ignore_mismatched_sizes": True} if has_head else {})

    def resize(self, base: PreTrainedModel) -> None:
        """Give the base's embeddings and head the number of rows that the adapter holds for them."""
        names = {module: name for name, module in base.named_modules()}
        for end in ends_of(base):
            shape = self.shapes.get(f"{names.get(end)}.weight")
            if shape and shape[0] != len(end.get_parameter("weight")):
                with torch.random.fork_rng(devices=[]):
                    base.resize_token_embeddings(shape[0], mean_resizing=False)
                return

    def onto(self, base: PreTrainedModel, *, is_trainable: bool) -> "PeftModel":
        """Load it onto its base, with all that was changed beside it. Weights that do not match are an error."""
        options = {"is_trainable": is_trainable, "strict_adapter_check": "ignore", **self.hub_options}
        mismatch = f"its weights do not match those of {type(base).__name__}"
        try:
            with importing_quietly():
                model = peft().PeftModel.from_pretrained(base, self.name, **options)
            options |= {"key_mapping": getattr(base, "_checkpoint_conversion_mapping", None)}
            result = model.load_adapter(self.name, "default", **options)  # again, since only this says what matched
        except (KeyError, RuntimeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)
            raise InputError(f"{mismatch}: {cause:.400}") from error
        faults = {"it lacks": result.missing_keys, "the model has no place for": unmatched(result.unexpected_keys)}
        if found := [f"{fault} {first_few(names, ', ', shown=1)}" for fault, names in faults.items() if names]:
            raise InputError(f"{mismatch}: {'; '.join(found)}.")
        mark(model, [it for it in tensors_of_base(model) if plain_name(it.removeprefix(PREFIX)) in self.shapes])
        if path := file_of(self.name, BESIDE, **self.hub_options):
            self._load_beside(model, Path(path))
        return model

    def _load_beside(self, model: nn.Module, path: Path) -> None:
        """Load the base's tensors from the file beside the adapter. The rest of it is only for resuming."""
        with safe_open(path, "pt") as file:
            for_resuming = set(json.loads((file.metadata() or {}).get("for_resuming", "[]")))
        own = {plain_name(name.removeprefix(PREFIX)): name for name in tensors_of_base(model)}
        found: dict[str, Tensor] = {}
        unknown = []
        for name, tensor in deferred_file(path).items():
            if (plain := plain_name(name.removeprefix(PREFIX))) in own:
                found[own[plain]] = tensor
            elif name not in for_resuming and not _is_an_adapters_buffer(name, model):
                unknown.append(name)
        if unknown:
            raise InputError(f"its {BESIDE} holds weights that its base lacks: {first_few(unknown, ', ', shown=2)}")
        model.load_state_dict(found, strict=False)
        mark(model, found.keys() & dict(model.named_parameters(remove_duplicate=False)).keys(), as_trained=True)

    @cached_property
    def _base_changes(self) -> dict[str, Any]:
        return _read_json(path) if (path := file_of(self.name, BASE_CHANGES, **self.hub_options)) else {}


def _is_an_adapters_buffer(name: str, model: nn.Module) -> bool:
    """Tell the buffers that PEFT's own file has restored, under whatever name the adapter had when it was saved."""
    parts = name.removeprefix(PREFIX).split(".")
    for own, _ in model.named_buffers(remove_duplicate=False):
        own_parts = own.removeprefix(PREFIX).split(".")
        if len(parts) == len(own_parts) and all(
            it in (part, "default") for part, it in zip(parts, own_parts, strict=True)
        ):
            return True
    return False


def _without_vocabulary(config: dict[str, Any]) -> dict[str, Any]:
    inner = {name: _without_vocabulary(it) for name, it in config.items() if name.endswith("_config") and it}
    return {name: it for name, it in (config | inner).items() if name != "vocab_size" and it != {}}


def _read_json(path: str) -> dict[str, Any]:
    with explaining(f"{path} cannot be read"):
        return json.loads(Path(path).read_text(encoding="utf-8"))
