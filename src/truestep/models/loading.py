"""Loads a causal language model from a hub name, a folder or an object. Cheap checks come before the weights."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import has_file

from truestep.data.examples import Example
from truestep.errors import InputError, explaining, one_line
from truestep.models.adapters import peft, stored_adapter, vocabulary_of
from truestep.models.deferred import deferring, is_deferred, read_in
from truestep.models.parts import base_weights
from truestep.models.templates import grow_embeddings

log = logging.getLogger(__name__)

_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code")
WITH_IMAGES = "To train on images, give SFTTrainer a data_collator and dataset_kwargs={'skip_prepare_dataset': True}."
Adapt = Callable[[PreTrainedModel], PreTrainedModel]


class ModelSource:
    def __init__(
        self,
        given: str | os.PathLike[str] | PreTrainedModel,
        argument: str,
        options: dict[str, Any] | None,
        trust_remote_code: bool,
        may_see: bool = False,
    ) -> None:
        """Read the model's config. `argument` is what messages call it, and `options` are for `from_pretrained`.

        With `may_see`, a vision-language model is loaded whole, and with its processor.
        """
        self._argument, self._object = argument, None
        self._options = {"trust_remote_code": trust_remote_code, **_loading_options(options or {})}
        self._hub_options = {name: self._options[name] for name in _HUB_OPTIONS if name in self._options}
        self._file_options = {name: it for name, it in self._hub_options.items() if name != "trust_remote_code"}
        self._least_vocabulary, self._has_said_why = 0, False
        self.adapter: dict[str, Any] | None = None
        """Its config, where the name is an adapter's."""
        if isinstance(given, str | os.PathLike):
            self.name = self._base = os.path.expanduser(given)
            self.config = self._read_config(may_see)
        elif isinstance(given, torch.nn.Module) and hasattr(given, "get_output_embeddings"):
            self._object, self.config = given, given.config
            self.name = self._base = self.config.name_or_path
            if self.config.is_encoder_decoder or not given.can_generate():  # type: ignore[operator]
                raise InputError(f"{argument} is a {type(given).__name__}, not a causal language model.")
        else:
            raise InputError(f"{argument} must be a hub name, a folder or a transformers model, not {given!r:.80}.")
        self.is_loaded, self.has_device_map = self._object is not None, "device_map" in self._options
        self.may_be_rounded = not self.is_loaded and {"dtype", "torch_dtype"}.isdisjoint(options or ())
        """Whether the user has left the dtype of its weights open."""
        self.is_for_images = _is_for_images(self.config)
        self._sees = may_see and self.is_for_images

    def let_go(self) -> None:
        self._object = None

    def make_room_for(self, token_count: int) -> None:
        """Have `load` give a model with embeddings for that many tokens."""
        self._least_vocabulary = max(self._least_vocabulary, token_count)

    def tokenizer(self) -> "transformers.PreTrainedTokenizerBase | transformers.ProcessorMixin | None":
        """Load the model's own tokenizer, or return None where there is none; tokenised rows need none."""
        is_bare = self.adapter and not has_file(self.name, "tokenizer_config.json", **self._file_options)
        name, options = (self._base, self._base_options) if is_bare else (self.name, self._hub_options)
        if not name:
            return None
        if self._sees and not self.is_loaded:
            with self._explaining_failure("has a processor that cannot be loaded"):
                return transformers.AutoProcessor.from_pretrained(name, **options)
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, **options)
        except (OSError, ValueError) as error:
            if Path(name).is_dir() and not any(Path(name).glob("tokenizer*")):
                return None
            raise InputError(f"The tokenizer of {name!r} cannot be loaded: {one_line(error)}") from error
        # For a folder without tokenizer files, transformers makes up one that knows only its special tokens.
        return tokenizer if len(tokenizer) > len(tokenizer.get_added_vocab()) + 1 else None

    def check_fits(self, examples: Sequence[Example]) -> None:
        """Refuse tokens and positions for which the model has no embedding."""
        config = self.config.get_text_config()
        positions = 0 if getattr(config, "rope_parameters", None) else getattr(config, "max_position_embeddings", 0)
        vocabulary = max(config.vocab_size, self._least_vocabulary)
        for example in examples:
            for sequence in example.sequences:
                for token in (sequence.ids.min(), sequence.ids.max()):
                    if not 0 <= token < vocabulary:
                        raise InputError(
                            f"{example.origin}: token id {token} is outside the {vocabulary:,} tokens of the "
                            f"{self._argument}. Use the model's own tokenizer, or resize its embeddings."
                        )
                if positions and 0 < positions < len(sequence):
                    raise InputError(
                        f"{example.origin}: {len(sequence):,} tokens do not fit the {positions:,} positions of the "
                        f"{self._argument}. Set max_length={positions}."
                    )

    def load(self, adapt: Adapt = lambda model: model) -> PreTrainedModel:
        """Load the model, and pass it through `adapt`, which may add an adapter."""
        return adapt(self._load(self._options))

    def load_deferred(self, adapt: Adapt = lambda model: model) -> PreTrainedModel:
        """Load the model but leave its weights in their files. Where that cannot be done, say so once."""
        is_quantised = "quantization_config" in self._options or getattr(self.config, "quantization_config", None)
        if self.is_loaded or is_quantised:
            return self.load(adapt)  # a quantiser works on each weight as it is read
        random_state = torch.get_rng_state()
        try:
            with deferring():
                model = self._load({name: it for name, it in self._options.items() if name != "device_map"})
            was_deferred = _is_mostly_deferred(model)
            model = adapt(model)
        except Exception as error:  # a family's or an adapter's own code; a real fault is raised again below
            cause = one_line(error.__cause__ or error)
        else:
            read_in(model, lambda it: not (is_deferred(it) and isinstance(it, torch.nn.Parameter) and it.ndim))
            if not _is_mostly_deferred(model):
                unread = "most weights do not come from safetensors files as they are"
                self._say_why_whole("its adapter rewrites or replaces most weights" if was_deferred else unread)
            return model
        torch.set_rng_state(random_state)
        model = self.load(adapt)
        self._say_why_whole(f"reading it weight by weight failed ({cause:.200})")
        return model

    def _say_why_whole(self, reason: str) -> None:
        if not self._has_said_why:
            log.warning(f"The {self._argument} is first loaded whole into each process's memory, as {reason}.")
        self._has_said_why = True

    def _load(self, options: dict[str, Any]) -> PreTrainedModel:
        model = self._from_pretrained(options) if self._object is None else self._object
        if self._least_vocabulary:
            grow_embeddings(model, self._least_vocabulary)
        return model

    def _from_pretrained(self, options: dict[str, Any]) -> PreTrainedModel:
        auto_class = transformers.AutoModelForImageTextToText if self._sees else transformers.AutoModelForCausalLM
        with self._explaining_failure("cannot be loaded"):
            if self.adapter is None:
                return auto_class.from_pretrained(self.name, **options)
            options = {name: it for name, it in options.items() if name not in _HUB_OPTIONS} | self._base_options
            base = auto_class.from_pretrained(self._base, **options)
            grow_embeddings(base, self._least_vocabulary)
            with suppress(OSError):  # PEFT keeps none, but truestep saves one beside the adapter
                base.generation_config = GenerationConfig.from_pretrained(self.name, **self._file_options)
            return peft().PeftModel.from_pretrained(base, self.name, is_trainable=True, **self._file_options)

    @property
    def _base_options(self) -> dict[str, Any]:
        """The hub options for an adapter's base. The user's revision and subfolder are those of the adapter."""
        options = {name: it for name, it in self._hub_options.items() if name not in ("revision", "subfolder")}
        return options | {"revision": (self.adapter or {}).get("revision") or "main"}

    def _read_config(self, may_see: bool) -> PreTrainedConfig:
        folder = Path(self.name, self._options.get("subfolder", ""))
        if not folder.is_dir() and (folder.exists() or os.path.isabs(self.name) or self.name.startswith(".")):
            raise InputError(f"{self._argument}: there is no folder {folder}.")
        if not (folder / "config.json").exists():
            self.adapter = stored_adapter(str(folder) if folder.is_dir() else self.name, self._file_options)
        if self.adapter is not None:
            if self.adapter.get("task_type") not in (None, "CAUSAL_LM"):
                raise InputError(f"{self._argument} {self.name!r} is an adapter for {self.adapter['task_type']}.")
            self._base = self.adapter.get("base_model_name_or_path") or ""
            with self._explaining_failure(f"is an adapter whose base model, {self._base!r}, cannot be read"):
                config = AutoConfig.from_pretrained(self._base, **self._base_options)
            self.make_room_for(vocabulary_of(self.adapter, folder))
        elif folder.is_dir() and not (folder / "config.json").exists():
            raise InputError(f"{self._argument}: the folder {folder} has no config.json.")
        else:
            with self._explaining_failure("cannot be read, as a folder or from the Hugging Face Hub"):
                config = AutoConfig.from_pretrained(self.name, **self._hub_options)
        has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or has_own_code
        if config.is_encoder_decoder or not (is_causal or (may_see and _is_for_images(config))):
            hint = f" {WITH_IMAGES}" if _is_for_images(config) and not config.is_encoder_decoder else ""
            raise InputError(
                f"{self._argument} {self.name!r} is a {config.model_type}, not a causal language model.{hint}"
            )
        return config

    def _explaining_failure(self, failure: str) -> AbstractContextManager[None]:
        return explaining(f"{self._argument} {self.name!r} {failure}")


def _is_mostly_deferred(model: PreTrainedModel) -> bool:
    """Tell whether most weights are deferred, besides an adapter's and the embeddings and head, which may be grown."""
    ends = {it for end in (model.get_input_embeddings(), model.get_output_embeddings()) for it in end.parameters()}
    weights = [it for it in base_weights(model).values() if it not in ends]
    return 2 * sum(it.numel() for it in weights if is_deferred(it)) >= sum(map(torch.numel, weights))


def _is_for_images(config: PreTrainedConfig) -> bool:
    has_own_code = "AutoModelForImageTextToText" in getattr(config, "auto_map", {})
    return has_own_code or type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _loading_options(given: dict[str, Any]) -> dict[str, Any]:
    """Clean up the options. Scripts pass None for what is unset, and fp32 as `dtype` beside a `torch_dtype`."""
    unset = (*_HUB_OPTIONS, "attn_implementation", "device_map", "quantization_config", "use_cache")
    options = {name: value for name, value in given.items() if value is not None or name not in unset}
    older = options.pop("torch_dtype", options.get("dtype", torch.float32))
    names = [str(it).removeprefix("torch.") for it in (options.get("dtype"), older)]
    if names[0] not in ("None", "float32", names[1]) and older is not None:
        raise InputError("model_init_kwargs: torch_dtype is the older name of dtype, but they differ. Give one.")
    if isinstance(places := options.get("device_map"), dict) and len(set(map(str, places.values()))) > 1:
        raise InputError("device_map spreads the model over several devices, but a process trains on one. See fsdp.")
    return options | {"dtype": options.get("dtype") if older is None else older}
