"""The trainer for supervised fine-tuning."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

from transformers import EvalPrediction

from truestep.compat.arguments import takes_older_arguments
from truestep.compat.tokenised import with_tokens
from truestep.compat.trl_trainer import AsInTrl, named, returned
from truestep.config.base import notes_on_unused
from truestep.config.sft import SFTConfig
from truestep.data.encoding.recipe import Truncation
from truestep.data.sets import Use
from truestep.distributed.joining import on_all_processes
from truestep.engine.callbacks import Callback
from truestep.tasks.base import Context
from truestep.tasks.sft import SFTTask
from truestep.tasks.supervised.padded import PaddingCollator
from truestep.tasks.supervised.texts import FormatRow, Preparing, is_packed
from truestep.trainers.base import BaseTrainer, ModelOrName, OptimizerClass, Optimizers
from truestep.trainers.trainer import DEFAULT_LOSS, Trainer


class SFTTrainer(AsInTrl, BaseTrainer):
    """Trains a causal language model on texts, dialogues, or prompts with completions.

    Args:
        model: A hub name, a folder or a loaded model.
        args: The settings. A loss of your own is fastest as their `loss_type`.
        data_collator: Makes a padded batch of tokenised rows. With one of your own, no prefix is shared.
        train_dataset: A list of dicts, a `datasets.Dataset`, a stream, or the path of a data file; see docs/data.md.
        eval_dataset: The same, or a dict of them by name.
        processing_class: The tokenizer or, for rows with images, the processor. By default, the model's own.
        compute_loss_func, compute_metrics, callbacks, optimizers, optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics, peft_config: As for `Trainer`.
        quantization_config: How to quantise a model that is given by name. It needs an adapter.
        formatting_func: A function that is given a row, and returns the text to train on.
        ref_model: A frozen model, given as `model` is, whose log-probs a `loss_type` function can read.

    Example:
        trainer = SFTTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", SFTConfig("runs/sft"), train_dataset="chats.jsonl")
        trainer.train()
        trainer.save_model()
    """

    args: SFTConfig
    _task: SFTTask
    _config_class = SFTConfig
    chat_template = None
    compute_loss, predict = Trainer.compute_loss, Trainer.predict

    @takes_older_arguments
    @on_all_processes
    def __init__(
        self,
        model: ModelOrName,
        args: SFTConfig | None = None,
        data_collator: Callable[[list[Any]], Any] | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: object = None,
        compute_loss_func: Callable[..., Any] | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, Any]] | None = None,
        callbacks: Iterable[Callback] | None = None,
        optimizers: Optimizers = (None, None),
        optimizer_cls_and_kwargs: OptimizerClass | None = None,
        preprocess_logits_for_metrics: Callable[[Any, Any], Any] | None = None,
        quantization_config: object = None,
        peft_config: object = None,
        formatting_func: FormatRow | None = None,
        *,
        ref_model: ModelOrName | None = None,
    ) -> None:
        self.data_collator, self.compute_loss_func = data_collator, compute_loss_func
        self.compute_metrics, self.preprocess_logits_for_metrics = compute_metrics, preprocess_logits_for_metrics
        loading: Any = {"ref_model": ref_model, "peft_config": peft_config, "quantization_config": quantization_config}
        self._formatting_func = formatting_func
        task = partial(self._new_task, model=model, default_loss=DEFAULT_LOSS, format_row=formatting_func, **loading)
        data = train_dataset, eval_dataset, processing_class
        super().__init__(task, args, *data, callbacks, optimizers, optimizer_cls_and_kwargs)

    @cached_property
    def completion_only_loss(self) -> bool:
        """The setting or, where that is unset, whether the rows have a `prompt` and a `completion`."""
        if self.args.completion_only_loss is not None:
            return self.args.completion_only_loss
        statistics = self._context.train_set and self._context.train_set.statistics
        return bool(statistics and "prompt + completion" in statistics.formats)

    @cached_property
    def num_virtual_tokens(self) -> int:
        return self._task.lm.tokenising.virtual_tokens

    def _new_task(self, context: Context, **arguments: Any) -> SFTTask:
        task, args = SFTTask(context, **arguments), self.args
        if task.lm.sources[0].is_for_images and getattr(args, "ddp_find_unused_parameters", None) is None:
            vars(args)["ddp_find_unused_parameters"] = True  # as it reads in TRL, and as DDP always runs here
            self._logged_as_unused += notes_on_unused(args)
        if self.data_collator is None:
            task.lm.pad_with_eos()  # not for a script's collator, which may then take the EOS for padding
            limit = None if args._skips_preparation or args.packing else args.max_length
            truncation = Truncation(limit, keep_end=args.truncation_mode == "keep_end")
            pad_token_id = getattr(task.lm.tokenizer, "pad_token_id", None) or 0
            self.data_collator = PaddingCollator(pad_token_id, truncation, task.collated.images)
        return task

    def _prepare_dataset(  # type: ignore[override]  # TRL's two trainers differ in this way
        self,
        dataset: object,
        processing_class: object,
        args: SFTConfig,
        packing: bool,
        formatting_func: FormatRow | None,
        dataset_name: str,
    ) -> Any:
        """Return the rows with their tokens. What an override returns is packed afterwards, if it passed `packing`."""
        self._check_own(processing_class, args)
        self._preparing = Preparing(formatting_func, packs=packing)
        return with_tokens(dataset, self._task.examples(dataset, *named(dataset_name), self._preparing))

    def _through_prepare_dataset(self, dataset: object, use: Use) -> object:
        self._task.prepared[use] = []
        return dataset if self.args._skips_preparation else super()._through_prepare_dataset(dataset, use)

    def _prepared_one(self, dataset: object, use: Use, name: str) -> object:
        self._preparing = Preparing(is_done=True)  # unless the override calls this class's
        given = self.processing_class, self.args, is_packed(self.args, use), self._formatting_func
        prepared = returned(self._prepare_dataset(dataset, *given, name))
        self._task.prepared[use].append((prepared, self._preparing))
        return prepared
