"""Loads a language model, or any adapter with its base, from a name or an object. Cheap checks come first."""

import logging
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import has_file

from truestep.data.examples import Example
from truestep.errors import InputError, explaining, first_few, one_line, suggestion
from truestep.models import classes, classifiers, kinds
from truestep.models.deferred import deferring, is_deferred, read_in
from truestep.models.fitting import check_fits
from truestep.models.options import HUB_OPTIONS, cleaned_options
from truestep.models.parts import base_model_of, base_weights, ends_of
from truestep.models.processor_files import keep_processor_files
from truestep.models.stored_adapter import StoredAdapter
from truestep.models.templates import grow_embeddings

log = logging.getLogger(__name__)

Adapt = Callable[[PreTrainedModel], PreTrainedModel]


class ModelSource:
    def __init__(
        self,
        given: str | os.PathLike[str] | PreTrainedModel,
        argument: str,
        options: dict[str, Any] | None,
        trust_remote_code: bool,
        may_see: bool = False,
        *,
        is_for_merging: bool = False,
        as_classifier: bool = False,
        may_get_a_head: bool = True,
    ) -> None:
        """Read the model's config. `argument` is what messages call it, and `options` are for `from_pretrained`.

        With `may_see`, a vision-language model comes with its processor. One that `is_for_merging` may be of any kind.
        With `as_classifier` it is a sequence classifier with one label, and a language model gets such a head.
        Unless it `may_get_a_head`, a classifier whose files lack any weight is refused.
        """
        self._argument, self._object = argument, None
        self._options = {"trust_remote_code": trust_remote_code, **cleaned_options(options or {})}
        self._hub_options = {name: self._options[name] for name in HUB_OPTIONS if name in self._options}
        self._file_options = {name: it for name, it in self._hub_options.items() if name != "trust_remote_code"}
        self._least_vocabulary, self._has_said_why, self._has_named_missing = 0, False, False
        self._is_for_merging, self.as_classifier, self._may_get_a_head = is_for_merging, as_classifier, may_get_a_head
        self._weak_object: weakref.ref[PreTrainedModel] | None = None
        self.adapter: StoredAdapter | None = None
        if isinstance(given, str | os.PathLike):
            self.name = self._base = os.path.expanduser(given)
            self.config = self._read_config()
        elif isinstance(given, torch.nn.Module) and hasattr(given, "get_output_embeddings"):
            given = kinds.without_compiling(given, argument)
            self._object, self.config = given, given.config
            self.name = self._base = self.config.name_or_path
            if as_classifier:
                classifiers.check_loaded(given, argument)
            elif self.config.is_encoder_decoder or not given.can_generate():
                raise kinds.not_causal(argument, type(base_model_of(given)).__name__, self.config)
        else:
            found = kinds.described(given)
            raise InputError(f"{argument} must be a hub name, a folder or a transformers model, not {found}.")
        self.is_loaded, self.has_device_map = self._object is not None, "device_map" in self._options
        self.may_be_rounded = not self.is_loaded and {"dtype", "torch_dtype"}.isdisjoint(options or ())
        """Whether the user has left the dtype of its weights open."""
        self.is_for_images = classes.is_for_images(self.config)
        self._sees = may_see and self.is_for_images
        self._is_a_classifier = as_classifier or bool(self.adapter and self.adapter.is_of_a_classifier)
        self.has_two_classes = not (self.is_loaded or self._is_a_classifier) and classes.has_two_classes(self.config)
        self.is_whole = self.has_two_classes and not (self.adapter and self._fits_the_language_model(self.adapter))
        """Whether it is loaded with its vision tower, in a family that has a class without one too."""

    @property
    def options(self) -> Mapping[str, Any]:
        """What `from_pretrained` is given."""
        return self._options

    @property
    def revision(self) -> str | None:
        return self._options.get("revision")

    def let_go(self) -> None:
        """Let a model that was given as an object be freed. While another holds it, `load` still gives it."""
        if self._object is not None:
            self._object, self._weak_object = None, weakref.ref(self._object)

    def make_room_for(self, token_count: int) -> None:
        """Have `load` give a model with embeddings for that many tokens."""
        self._least_vocabulary = max(self._least_vocabulary, token_count)

    def tokenizer(self) -> "transformers.PreTrainedTokenizerBase | transformers.ProcessorMixin | None":
        """Load the model's own tokenizer, or return None where there is none; tokenised rows need none."""
        name, options = self._where_tokenizer_is()
        if not name:
            return None
        if self._sees and not self.is_loaded:
            return self.processor()
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, **options)
        except Exception:  # a family's own tokenizer fails in many ways
            if Path(name).is_dir() and not any(Path(name).glob("tokenizer*")):
                return None
            with explaining(f"The tokenizer of {name!r} cannot be loaded"):
                raise
        # For a folder without tokenizer files, transformers makes up one that knows only its special tokens.
        return tokenizer if len(tokenizer) > len(tokenizer.get_added_vocab()) + 1 else None

    def processor(self) -> Any:
        name, options = self._where_tokenizer_is()
        with self._explaining_failure("has a processor that cannot be loaded"):
            return transformers.AutoProcessor.from_pretrained(name, **options)

    def use_vision_tower(self) -> None:
        """Have `load` give the class that takes images."""
        self._sees = self.is_for_images

    def _where_tokenizer_is(self) -> tuple[str, dict[str, Any]]:
        is_bare = self.adapter and not has_file(self.name, "tokenizer_config.json", **self._file_options)
        return (self._base, self._base_options) if is_bare else (self.name, self._hub_options)

    def check_fits(self, examples: Sequence[Example], virtual_tokens: int = 0) -> None:
        check_fits(examples, self.config.get_text_config(), self._argument, self._least_vocabulary, virtual_tokens)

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

    def load_whole_base(self) -> PreTrainedModel:
        """Load an adapter's base with its vision tower, deferred."""
        auto_class = transformers.AutoModelForImageTextToText
        with self._explaining_failure("has a base that cannot be loaded"), deferring():
            return self._with_processor_files(auto_class.from_pretrained(self._base, **self._options_for_base()))

    def _say_why_whole(self, reason: str) -> None:
        if not self._has_said_why:
            log.warning(f"The {self._argument} is first loaded whole into each process's memory, as {reason}.")
        self._has_said_why = True

    def _load(self, options: dict[str, Any]) -> PreTrainedModel:
        given = self._weak_object() if self._weak_object else self._object
        model = self._from_pretrained(options) if given is None else given
        if self._least_vocabulary and not self.adapter:
            grow_embeddings(model, self._least_vocabulary)
        return self._with_processor_files(model)

    def _with_processor_files(self, model: PreTrainedModel) -> PreTrainedModel:
        if self.is_for_images and not self._sees and classes.is_for_images(model.config):
            places = [(self.name, self._file_options), *([(self._base, self._base_options)] if self.adapter else [])]
            keep_processor_files(model, places, only_cached=self.is_loaded)
        return model

    def _from_pretrained(self, options: dict[str, Any]) -> PreTrainedModel:
        adapter, loader = self.adapter, classes.language_model_class(self.config, is_whole=self.is_whole)
        loader = transformers.AutoModelForImageTextToText if self._sees else loader
        if self.as_classifier:
            loader, options = transformers.AutoModelForSequenceClassification, options | {"num_labels": 1}
        with self._explaining_failure("cannot be loaded"):
            if adapter is None:
                return self._read(loader, self.name, options)
            if self._is_for_merging:
                loader = classes.class_under(self.config, adapter.config.get("task_type"), adapter.trained_as) or loader
            changes = adapter.base_options
            if self.has_two_classes and not self.is_whole:  # whose config is the one inside the base's
                changes = {"text_config": changes} if changes else {}
            base = self._read(loader, self._base, changes | self._options_for_base(options))
            adapter.resize(base)
            if self._least_vocabulary:
                grow_embeddings(base, self._least_vocabulary)
            with suppress(OSError):  # PEFT keeps none, but truestep saves one beside the adapter
                base.generation_config = GenerationConfig.from_pretrained(self.name, **self._file_options)
            return adapter.onto(base, is_trainable=not self._is_for_merging)

    def _read(self, loader: Any, name: str, options: dict[str, Any]) -> PreTrainedModel:
        to_come = self.adapter.shapes if self.adapter else ()
        if self._is_a_classifier:
            return classifiers.from_pretrained(loader, name, options, to_come, may_get_a_head=self._may_get_a_head)
        model, found = loader.from_pretrained(name, **options | {"output_loading_info": True})
        if (drawn := sorted(set(found["missing_keys"]).difference(to_come))) and not self._has_named_missing:
            self._has_named_missing = True
            log.warning(
                f"{self._argument} {name!r} has no {first_few(drawn, ', ')} in its files, so such weights are "
                f"untrained. If that is not meant, pass a folder that a whole {type(model).__name__} was saved to."
            )
        return model

    def _options_for_base(self, options: dict[str, Any] | None = None) -> dict[str, Any]:
        given = self._options if options is None else options
        return {name: it for name, it in given.items() if name not in HUB_OPTIONS} | self._base_options

    def _fits_the_language_model(self, adapter: StoredAdapter) -> bool:
        named = adapter.trained_as or ""
        return named.endswith("ForCausalLM") or classes.fit_the_language_model_alone(adapter.shapes)

    @property
    def _base_options(self) -> dict[str, Any]:
        """The hub options for an adapter's base. The user's revision and subfolder are those of the adapter."""
        options = {name: it for name, it in self._hub_options.items() if name not in ("revision", "subfolder")}
        return options | {"revision": (self.adapter and self.adapter.config.get("revision")) or "main"}

    def _read_config(self) -> PreTrainedConfig:
        folder = Path(self.name, self._options.get("subfolder", ""))
        if not folder.is_dir() and (folder.exists() or os.path.isabs(self.name) or self.name.startswith(".")):
            raise InputError(f"{self._argument}: {kinds.no_model_at(folder)}")
        if not (folder / "config.json").exists():
            self.adapter = StoredAdapter.find(self.name, self._file_options)
        if self.adapter is not None:
            task = self.adapter.config.get("task_type")
            if task not in (None, "CAUSAL_LM") and not (self._is_for_merging or self.as_classifier):
                raise InputError(f"{self._argument} {self.name!r} is an adapter for {task}. {kinds.PASS_A_DECODER}")
            self._base = self.adapter.config.get("base_model_name_or_path") or ""
            with self._explaining_failure(f"is an adapter whose base model, {self._base!r}, cannot be read"):
                config = AutoConfig.from_pretrained(self._base, **self._base_options)
            self.make_room_for(self.adapter.vocabulary)
        elif folder.is_dir() and not (folder / "config.json").exists():
            raise InputError(f"{self._argument}: {kinds.no_model_at(folder)}")
        else:
            nearby = suggestion(self.name, map(str, folder.parent.glob("*/"))) if not folder.is_dir() else ""
            failure = "cannot be read, as a folder or from the Hugging Face Hub"
            with self._explaining_failure(f"{failure}.{nearby} The Hub's answer" if nearby else failure):
                config = AutoConfig.from_pretrained(self.name, **self._hub_options)
        is_language_model = not config.is_encoder_decoder and (
            classes.is_causal(config) or classes.is_for_images(config)
        )
        subject = f"{self._argument} {self.name!r}"
        if self.as_classifier:
            classifiers.check_stored(config, self.adapter, self._options, subject, may_get_a_head=self._may_get_a_head)
        elif not (is_language_model or self._is_for_merging):
            raise kinds.not_causal(subject, config.model_type, config)
        elif not (self._is_for_merging or self.adapter):
            kinds.check_head(subject, config)
        return config

    def _explaining_failure(self, failure: str) -> AbstractContextManager[None]:
        return explaining(f"{self._argument} {self.name!r} {failure}")


def _is_mostly_deferred(model: PreTrainedModel) -> bool:
    """Tell whether most weights are deferred, besides an adapter's and the embeddings and head, which may be grown."""
    ends = {it for end in ends_of(model) for it in end.parameters()}
    weights = [it for it in base_weights(model).values() if it not in ends]
    return 2 * sum(it.numel() for it in weights if is_deferred(it)) >= sum(map(torch.numel, weights))
