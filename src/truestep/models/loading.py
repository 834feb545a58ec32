"""A causal language model from a hub name, a folder or an object. All that is cheap comes before the weights."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import has_file

from truestep.data.examples import Example
from truestep.errors import InputError, explaining, one_line
from truestep.models.adapters import peft, stored_adapter, vocabulary_of
from truestep.models.deferred import deferring, is_deferred, read_in
from truestep.models.templates import grow_embeddings

log = logging.getLogger(__name__)

_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code")
WITH_IMAGES = "To train on images, give SFTTrainer a data_collator and dataset_kwargs={'skip_prepare_dataset': True}."


class ModelSource:
    def __init__(
        self, given: Any, argument: str, options: dict[str, Any] | None, trust_remote_code: bool, may_see: bool = False
    ) -> None:
        """`argument` is what messages call the model; `options` are for `from_pretrained`.

        With `may_see`, a vision-language model is loaded whole, and with its processor.
        """
        self._argument, self._may_see = argument, may_see
        self._options = {"trust_remote_code": trust_remote_code, **_loading_options(options or {})}
        self._object, self.is_loaded, self._least_vocabulary = None, False, 0
        self._is_dtype_asked_for = not {"dtype", "torch_dtype"}.isdisjoint(options or ())
        self._has_said_why = False
        self.adapter: dict[str, Any] | None = None
        """Its config, where the name is an adapter's."""
        if isinstance(given, str | os.PathLike):
            self.name = os.path.expanduser(given)
            self._base = self.name
            self.config = self._read_config()
            if self.adapter is not None:
                self.make_room_for(vocabulary_of(self.adapter, Path(self.name, self._options.get("subfolder", ""))))
        elif isinstance(given, torch.nn.Module) and hasattr(given, "get_output_embeddings"):
            self._object, self.config, self.is_loaded = given, given.config, True
            self.name = self._base = self.config.name_or_path
            self._check_object(given)
        else:
            raise InputError(f"{argument} must be a hub name, a folder or a transformers model, not {given!r:.80}.")

    def let_go(self) -> None:
        self._object = None

    def make_room_for(self, token_count: int) -> None:
        """`load` will give a model with embeddings for that many tokens."""
        self._least_vocabulary = max(self._least_vocabulary, token_count)

    def tokenizer(self) -> Any:
        """The model's own tokenizer, or None where there is none; tokenised rows need none."""
        is_bare = self.adapter and not has_file(self.name, "tokenizer_config.json", **self._file_options)
        if not (name := self._base if is_bare else self.name):
            return None
        if self._sees and not self.is_loaded:
            with self._explaining_failure("has a processor that cannot be loaded"):
                options = self._base_options if is_bare else self._hub_options
                return transformers.AutoProcessor.from_pretrained(name, **options)
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, **(self._base_options if is_bare else self._hub_options))
        except (OSError, ValueError) as error:
            if Path(name).is_dir() and not any(Path(name).glob("tokenizer*")):
                return None
            raise InputError(f"The tokenizer of {name!r} cannot be loaded: {one_line(error)}") from error
        # For a folder without tokenizer files, transformers makes up one that knows only its special tokens.
        return tokenizer if len(tokenizer) > len(tokenizer.get_added_vocab()) + 1 else None

    def check_fits(self, examples: Sequence[Example]) -> None:
        """Refuse tokens and positions for which the model has no embedding."""
        config = self.config.get_text_config()
        positions = (
            None if getattr(config, "rope_parameters", None) else getattr(config, "max_position_embeddings", None)
        )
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

    @property
    def may_be_rounded(self) -> bool:
        """Whether the user has left the type of its weights open."""
        return not (self.is_loaded or self._is_dtype_asked_for)

    @property
    def has_device_map(self) -> bool:
        return "device_map" in self._options

    def load(self, adapt: Callable[[Any], Any] = lambda model: model) -> Any:
        """`adapt` adds an adapter."""
        return adapt(self._grown(self._options))

    def load_deferred(self, adapt: Callable[[Any], Any] = lambda model: model) -> Any:
        """As `load`, but with the weights left in their files where that can be done. Says so once where it cannot."""
        if self.is_loaded:
            return self.load(adapt)
        if "quantization_config" in self._options or getattr(self.config, "quantization_config", None):
            return self.load(adapt)  # a quantiser works on each weight as it is read
        random_state = torch.get_rng_state()
        try:
            with deferring():
                model = self._grown({name: it for name, it in self._options.items() if name != "device_map"})
            was_deferred = _is_mostly_deferred(model)
            model = adapt(model)
        except Exception as error:  # a family's or an adapter's own code; a real fault is raised again below
            cause = one_line(error.__cause__ or error)
        else:
            read_in(model, lambda it: not (is_deferred(it) and isinstance(it, torch.nn.Parameter) and it.ndim))
            if not _is_mostly_deferred(model):
                self._say_why_whole(
                    "its adapter rewrites or replaces most weights"
                    if was_deferred
                    else "most weights do not come from safetensors files as they are"
                )
            return model
        torch.set_rng_state(random_state)
        model = self.load(adapt)
        self._say_why_whole(f"reading it weight by weight failed ({cause:.200})")
        return model

    def _say_why_whole(self, reason: str) -> None:
        if not self._has_said_why:
            log.warning(f"The {self._argument} is first loaded whole into each process's memory, as {reason}.")
        self._has_said_why = True

    def _grown(self, options: dict[str, Any]) -> Any:
        model = self._as_stored(options)
        if self._least_vocabulary:
            grow_embeddings(model, self._least_vocabulary)
        return model

    def _as_stored(self, options: dict[str, Any]) -> Any:
        if self._object is not None:
            return self._object
        auto_class = transformers.AutoModelForImageTextToText if self._sees else AutoModelForCausalLM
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
    def _sees(self) -> bool:
        return self._may_see and self.is_for_images

    @property
    def is_for_images(self) -> bool:
        return _is_for_images(self.config)

    @property
    def _hub_options(self) -> dict[str, Any]:
        return {name: self._options[name] for name in _HUB_OPTIONS if name in self._options}

    @property
    def _file_options(self) -> dict[str, Any]:
        return {name: it for name, it in self._hub_options.items() if name != "trust_remote_code"}

    @property
    def _base_options(self) -> dict[str, Any]:
        """A revision and a subfolder are those of the adapter's repository."""
        options = {name: it for name, it in self._hub_options.items() if name not in ("revision", "subfolder")}
        return options | {"revision": (self.adapter or {}).get("revision") or "main"}

    def _read_config(self) -> Any:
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
        elif folder.is_dir() and not (folder / "config.json").exists():
            raise InputError(f"{self._argument}: the folder {folder} has no config.json.")
        else:
            with self._explaining_failure("cannot be read, as a folder or from the Hugging Face Hub"):
                config = AutoConfig.from_pretrained(self.name, **self._hub_options)
        has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
        is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or has_own_code
        if config.is_encoder_decoder or not (is_causal or (self._may_see and _is_for_images(config))):
            hint = f" {WITH_IMAGES}" if _is_for_images(config) and not config.is_encoder_decoder else ""
            raise InputError(
                f"{self._argument} {self.name!r} is a {config.model_type}, not a causal language model.{hint}"
            )
        return config

    def _check_object(self, model: Any) -> None:
        if self.config.is_encoder_decoder or not model.can_generate():
            raise InputError(f"{self._argument} is a {type(model).__name__}, not a causal language model.")

    def _explaining_failure(self, failure: str) -> AbstractContextManager[None]:
        return explaining(f"{self._argument} {self.name!r} {failure}")


def _is_mostly_deferred(model: Any) -> bool:
    """Leaving aside an adapter's weights, and the embeddings and the head, which may have been grown."""
    ends = {it for end in (model.get_input_embeddings(), model.get_output_embeddings()) for it in end.parameters()}
    adapters = getattr(model, "peft_config", {}).keys()
    weights = [it for name, it in model.named_parameters() if it not in ends and adapters.isdisjoint(name.split("."))]
    return 2 * sum(it.numel() for it in weights if is_deferred(it)) >= sum(map(torch.numel, weights))


def _is_for_images(config: Any) -> bool:
    has_own_code = "AutoModelForImageTextToText" in getattr(config, "auto_map", {})
    return has_own_code or type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _loading_options(given: dict[str, Any]) -> dict[str, Any]:
    """Scripts pass None for what their user left unset, and fp32 as `dtype` beside a recipe's `torch_dtype`."""
    unset = (*_HUB_OPTIONS, "attn_implementation", "device_map", "quantization_config", "use_cache")
    options = {name: value for name, value in given.items() if value is not None or name not in unset}
    older = options.pop("torch_dtype", options.get("dtype", torch.float32))
    names = [str(it).removeprefix("torch.") for it in (options.get("dtype"), older)]
    if names[0] not in ("None", "float32", names[1]) and older is not None:
        raise InputError("model_init_kwargs: torch_dtype is the older name of dtype, but they differ. Give one.")
    if isinstance(places := options.get("device_map"), dict) and len(set(map(str, places.values()))) > 1:
        raise InputError("device_map spreads the model over several devices, but a process trains on one. See fsdp.")
    return options | {"dtype": options.get("dtype") if older is None else older}
