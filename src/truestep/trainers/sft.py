"""Supervised fine-tuning."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from truestep.config.sft import SFTConfig
from truestep.data import blocks
from truestep.data.encoding import Encoder
from truestep.data.examples import Example
from truestep.data.formats import sft_formats
from truestep.data.order import permutation
from truestep.data.preparation import Truncation, prepare
from truestep.data.rows import Row, Table, read_table
from truestep.errors import InputError
from truestep.objectives.sft import SFTObjective
from truestep.trainers.language_model import LanguageModelTrainer, config_or_default, refuse_unsupported

log = logging.getLogger(__name__)


class SFTTrainer(LanguageModelTrainer):
    """Trains a causal language model on texts, dialogues, or prompts with completions.

    `model` is a hub name, a folder or a model. A dataset is a list of dicts, a `datasets.Dataset` or the path of a
    JSON or JSONL file. The arguments are those of TRL's `SFTTrainer`.
    """

    args: SFTConfig

    def __init__(
        self,
        model: Any,
        args: SFTConfig | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_loss_func: Any = None,
        compute_metrics: Any = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Any = None,
        quantization_config: Any = None,
        peft_config: Any = None,
        formatting_func: Callable[[dict[str, Any]], str] | None = None,
    ) -> None:
        refuse_unsupported(
            data_collator=data_collator,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
            quantization_config=quantization_config,
        )
        args = config_or_default(args, SFTConfig)
        super().__init__(args, train_dataset, optimizers, optimizer_cls_and_kwargs)
        self._formatting_func = formatting_func
        self._open_model(model, processing_class)
        self._refuse_unused_loading_options(self._source)
        if args.eos_token is not None:
            self._set_eos_token(args.eos_token)
        self._take_data(train_dataset, eval_dataset)

        scorer = self._load_model(peft_config)
        if args.eos_token is not None:
            _stop_generating_at(scorer.model, self._tokenizer.eos_token_id)
        objective = SFTObjective(scorer, args.max_tokens_per_micro_batch, args.max_length if args.packing else None)
        self._take_model(scorer.model, objective, callbacks)

    def _examples(self, dataset: Any, name: str, *, training: bool) -> Sequence[Example]:
        args = self.args
        table = self._formatted(read_table(dataset, name))
        packs = args.packing if training or args.eval_packing is None else args.eval_packing
        keeps_whole_rows = packs and args.packing_strategy != "bfd"
        examples = prepare(
            table,
            sft_formats(args.dataset_text_field),
            Encoder(self._tokenizer, args.completion_only_loss, args.assistant_only_loss),
            Truncation(None if keeps_whole_rows else args.max_length, keep_end=args.truncation_mode == "keep_end"),
        )
        if args.shuffle_dataset:
            examples = [examples[index] for index in permutation(len(examples), args._order_seed)]
        if packs and args.max_length:
            examples = blocks.pack(examples, args.max_length, args.packing_strategy)
            log.info(f"{table.name}: packed into {len(examples):,} blocks of up to {args.max_length:,} tokens.")
        self._source.check_fits(examples)
        return examples

    def _formatted(self, table: Table) -> Table:
        if (format_row := self._formatting_func) is None:
            return table
        rows = []
        for row in table.rows:
            if not isinstance(text := format_row(dict(row.fields)), str):
                raise InputError(f"{row.origin}: formatting_func must return text, not {text!r:.80}.")
            rows.append(Row({self.args.dataset_text_field: text}, row.origin))
        return Table(table.name, rows)

    def _set_eos_token(self, token: str) -> None:
        if self._tokenizer is None or token not in self._tokenizer.get_vocab():
            raise InputError(f"eos_token={token!r} is not one of the tokenizer's tokens.")
        self._tokenizer.eos_token = token


def _stop_generating_at(model: Any, token_id: int) -> None:
    stops = model.generation_config.eos_token_id
    stops = [stops] if isinstance(stops, int) else list(stops or ())
    model.generation_config.eos_token_id = list(dict.fromkeys([token_id, *stops]))
