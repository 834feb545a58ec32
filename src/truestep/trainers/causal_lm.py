"""What the SFT and DPO trainers share: a causal language model with its tokenizer, and the ways to verify a step."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from torch import nn

from truestep.config.language_model import LanguageModelArguments
from truestep.data.encoding import Encoder
from truestep.data.examples import Example
from truestep.data.formats import pair_formats
from truestep.data.preparation import Truncation, prepare
from truestep.data.rows import Table, read_table
from truestep.data.sets import ExampleSet, Prepared
from truestep.data.summary import summarise
from truestep.engine.comparison import Way
from truestep.errors import InputError
from truestep.models.adapters import check_continues, with_adapter
from truestep.models.loading import ModelSource
from truestep.models.precision import Precision, prepare_trained_weights
from truestep.objectives.base import Objective
from truestep.packing.head import Head, LogitTransform
from truestep.packing.planner import Planner
from truestep.packing.probe import probe
from truestep.packing.scorer import Scorer
from truestep.parallel.shards import rest, shards_of
from truestep.processes.agreement import digest
from truestep.processes.joining import join
from truestep.trainers import checks

_UNBOUNDED = 2**62


class CausalLM:
    """Reads the config and the tokenizer at once, and the weights only in `load`."""

    def __init__(
        self,
        model: Any,
        processing_class: Any,
        args: LanguageModelArguments,
        precision: Precision,
        peft_config: Any,
        quantization_config: Any,
        ref_model: Any = None,
    ) -> None:
        given = {"model": model} | ({} if ref_model is None else {"ref_model": ref_model})
        self._args, self._precision, self._peft_config = args, precision, peft_config
        options = dict(args.model_init_kwargs or {})
        if quantization_config is not None:
            options = {"device_map": {"": precision.device}, **options, "quantization_config": quantization_config}
        self.sources = [ModelSource(it, name, options, args.trust_remote_code) for name, it in given.items()]
        policy = self.sources[0]
        if quantization_config is not None:
            checks.can_be_quantised(policy, args, has_adapter=peft_config is not None or policy.adapter is not None)
        if policy.adapter is not None and peft_config is not None:
            check_continues(policy.adapter, peft_config, policy.name)
        if args.model_init_kwargs and all(source.is_loaded for source in self.sources):
            raise InputError("model_init_kwargs is set, but the model is loaded already. Pass its name, or unset it.")
        self.processing_class = self.sources[0].tokenizer() if processing_class is None else processing_class
        self.tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        if self.tokenizer is not None and not hasattr(self.tokenizer, "apply_chat_template"):
            raise InputError(f"processing_class must be a tokenizer or a processor, not {processing_class!r:.80}.")
        for reference in self.sources[1:]:
            self._check_same_tokens(reference)

    def tokenised(
        self, table: Table, name: str, tokenise: Callable[[], tuple[list[Example], dict[str, int]]]
    ) -> Prepared:
        """Process 0 tokenises for all."""

        def contents() -> str:
            vocabulary = self.tokenizer and (len(self.tokenizer), self.tokenizer.chat_template)
            return digest([vocabulary, [row.fields for row in table.rows]])

        checks.data_is_shared(name, len(table.rows), contents, join())
        examples, counts = join().from_main(f"the tokens of {name}", tokenise)
        for source in self.sources:
            source.check_fits(examples)
        return Prepared(examples, summarise(examples, counts))

    def pairs(self, dataset: Any, name: str, use: str) -> ExampleSet:
        truncation = Truncation(self._args.max_length, keep_end=self._args.truncation_mode == "keep_end")
        table, encoder = read_table(dataset, name), Encoder(self.tokenizer)
        return self.tokenised(table, name, lambda: prepare(table, pair_formats(), encoder, truncation, pairs=True))

    def findings(self, scorer: Scorer) -> dict[str, Any]:
        """For `run.json`."""
        return {"layout": asdict(scorer.planner)}

    def probed(self, model: Any, role: str = "model") -> Scorer:
        scorer = probe(model, self._precision, self._args.layout, role)
        # Each process works out its own share of a step, which needs all to have one layout.
        scorer.planner = join().from_main("the choice of a layout", lambda: scorer.planner)
        rest(model)
        return scorer

    def load(self) -> Any:
        source = self.sources[0]
        model = with_adapter(source.load(), None if source.adapter else self._peft_config)
        if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
            raise InputError("peft_config: adapters that add virtual tokens are not supported. Use LoRA or the like.")
        if not shards_of(model):
            prepare_trained_weights(model, self._precision, self._args.learning_rate)
        if (eos := getattr(self.tokenizer, "eos_token_id", None)) is not None:
            _stop_generating_at(model, eos)
        return model

    def _check_same_tokens(self, reference: ModelSource) -> None:
        if self.tokenizer is not None and not reference.is_loaded and (theirs := reference.tokenizer()) is not None:
            ours = self.tokenizer.get_vocab()
            if any(ours.get(token, number) != number for token, number in theirs.get_vocab().items()):
                raise InputError(
                    f"ref_model {reference.name!r} has another tokenizer, so it cannot score these tokens."
                )


def _stop_generating_at(model: Any, token_id: int) -> None:
    stops = model.generation_config.eos_token_id
    stops = [stops] if isinstance(stops, int) else list(stops or ())
    if token_id not in stops:
        model.generation_config.eos_token_id = [token_id, *stops]


Rescorer = Callable[[Scorer], Scorer]


def ways_of_scoring(
    objective_with: Callable[[Rescorer, int | None], Objective],
    examples: list[Any],
    args: LanguageModelArguments,
    layout: str,
) -> Iterator[Way]:
    """`objective_with` makes the trainer's objective with changed scorers and another token budget."""
    ways = [
        ("plain: a sequence at a time", _plain, 1),
        (f"{layout}, whole", _without_autocast, _UNBOUNDED),
        (f"{layout}, split as configured", _without_autocast, args.max_tokens_per_micro_batch),
        (f"{layout}, an example at a time", _without_autocast, 1),
    ]
    for name, change, budget in ways:
        objective = objective_with(change, budget)
        yield Way(name, objective, objective.split(examples, args.per_device_train_batch_size))


def _without_autocast(scorer: Scorer) -> Scorer:
    return Scorer(scorer.model, scorer.head, scorer.planner, Precision(scorer.precision.device))


def _plain(scorer: Scorer) -> Scorer:
    """With the model's own attention and its own logits."""
    own_logits = Head(nn.Identity(), LogitTransform(), scorer.head.vocabulary_size)
    planner = Planner("alone", rope_limit=scorer.planner.rope_limit)
    return Scorer(scorer.model, own_logits, planner, Precision(scorer.precision.device))
