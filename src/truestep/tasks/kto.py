"""Kahneman-Tversky optimisation: answers that are each labelled good or bad, against a reference."""

import logging
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from truestep.checkpoint.finding import Checkpoint
from truestep.config.kto import KTOConfig
from truestep.data.encoding.recipe import Truncation
from truestep.data.encoding.store import Store, outline
from truestep.data.encoding.summary import tree_tokens
from truestep.data.examples import Example
from truestep.data.formats.catalog import labelled_formats
from truestep.data.formats.labels import LABEL
from truestep.data.sampling import Sampler, StepOrder
from truestep.data.sets import ExampleSet, Prepared, Use
from truestep.engine.schedule import Schedule
from truestep.objective import Objective
from truestep.tasks.base import Context, Options
from truestep.tasks.collated.task import Predicted
from truestep.tasks.sequences.referenced import ReferencedTask
from truestep.tasks.sequences.tokenising import Tokenised, Tokenising
from truestep.tasks.unpaired.balance import tell_balance
from truestep.tasks.unpaired.logits import Logits
from truestep.tasks.unpaired.mismatching import mismatched, partners
from truestep.tasks.unpaired.objective import METRICS, MISMATCHED, KTOObjective
from truestep.tasks.unpaired.orders import ByPrompt, ShuffledOnce

log = logging.getLogger(__name__)

_STREAMED_ROWS_COUNTED = 256
_SIDES = {"desirable_rows": "chosen", "undesirable_rows": "rejected"}


class KTOTask(ReferencedTask[KTOConfig]):
    name, example_noun = "kto", "sequence"
    objective_class = KTOObjective
    applies_weights = True

    def __init__(self, context: Context, model: object, **loading: Any) -> None:
        super().__init__(context, model, **loading)
        self.lm.pad_with_eos()
        self._logits, self._knows_its_steps = Logits(context, None), False

    def examples(self, dataset: object, name: str, use: Use) -> ExampleSet:
        return tokenised(self.lm.tokenising, self.args, dataset, name, use)

    def sampler(self, examples: ExampleSet) -> Sampler:
        usual = super().sampler(examples)  # which refuses settings that leave no step
        return _order(examples, self.args) if isinstance(examples, Tokenised) else usual

    def metric_names(self) -> Sequence[str] | None:
        """List the metrics that some eval set gives. One with only good answers has none of bad ones, nor a margin."""
        if self._logits.wants_predictions:
            return None
        summaries = [it.summary or {} for it in self.context.eval_sets.values()]
        lacking = [name for key, name in _SIDES.items() if all(it.get(key) == 0 for it in summaries)]
        lacking += ["margins"] * bool(lacking) + ["aux_loss"] * (not self.router_loss)
        return [it for it in METRICS if it.rpartition("/")[2] not in lacking]

    def begin_run(self) -> tuple[Objective, dict[str, Any]]:
        if self.args._step_size == 1 and self.args._estimates_kl:
            log.warning(
                "A step has one row, and so no other answer to estimate the KL divergence with. The estimate is 0, "
                "which makes the loss apo_zero_unpaired. Raise global_batch_size; the micro-batch may stay at 1."
            )
        return super().begin_run()

    def columns_read(self, examples: ExampleSet, *, warns: bool = False) -> set[str]:
        # Not in `columns`, under which the rows' flags and weights would be left to the loss.
        return super().columns_read(examples, warns=warns) | {LABEL}

    def identity(self, checkpoint: Checkpoint | None) -> dict[str, dict[str, Any]]:
        identity = super().identity(checkpoint)
        if isinstance(order := self.sampler(self.train_set), ShuffledOnce):  # which NumPy may change in any version
            identity["data"]["the checksum of its shuffle"] = zlib.crc32(order.rows.astype("<i8").tobytes())
        return identity

    @property
    def scores_as_it_goes(self) -> bool:
        return self.args._estimates_kl and not self._knows_its_steps

    def also_scored(self, examples: Prepared, schedule: Schedule | None) -> list[Example]:
        """List the mismatched examples of an eval set, or of the steps of the first epoch."""
        if not self.args._estimates_kl:
            return []
        steps = [list(range(examples.count or 0))]
        if schedule:
            sampler, count = schedule.sampler, min(schedule.total_steps, schedule.steps_per_epoch)
            is_ours = isinstance(sampler, ByPrompt | ShuffledOnce)  # asking a script's would draw from it
            steps = [sampler.indices(0, it) for it in range(count)] if is_ours else []
            has_new_steps = isinstance(sampler, ByPrompt) and sampler.is_redrawn and count < schedule.total_steps
            self._knows_its_steps = is_ours and not has_new_steps
        collected = (self.collect(examples.fetch(it), training=schedule is not None) for it in steps)
        return [it.fields[MISMATCHED] for step in collected for it in step if MISMATCHED in it.fields]

    def collect(self, examples: list[Example], *, training: bool) -> list[Example]:
        """Give each example its prompt with another's answer."""
        if not self.args._estimates_kl:
            return examples
        is_trls = (
            training and self.args.train_sampling_strategy == "sequential" and isinstance(self.train_set, Prepared)
        )
        collected, cut = list(examples), self._truncation
        for place, other in partners(examples, as_drawn=is_trls).items():
            fields = {**examples[place].fields, MISMATCHED: mismatched(examples[place], examples[other], cut)}
            collected[place] = replace(examples[place], fields=fields)
        return collected

    def evaluate(self, examples: ExampleSet, ignore_keys: Sequence[str] | None, generation: Options) -> dict[str, Any]:
        if self._logits.wants_predictions:
            return self.predict(examples, ignore_keys, generation, keeps=False)[0]
        return super().evaluate(examples, ignore_keys, generation)

    def predict(
        self, examples: ExampleSet, ignore_keys: Sequence[str] | None, generation: Options, *, keeps: bool = True
    ) -> Predicted:
        figures = super().evaluate(examples, ignore_keys, generation)
        of_logits, results = self._logits.predict(examples, ignore_keys, generation, keeps=keeps)
        return of_logits | figures, results

    @property
    def _truncation(self) -> Truncation:
        """A long prompt with another's long answer must also fit a model that has a table of positions."""
        configs = [it.config.get_text_config() for it in self.lm.sources]
        tables = [it for it in configs if not getattr(it, "rope_parameters", None)]
        limits = [self.args.max_length, *(getattr(it, "max_position_embeddings", None) for it in tables)]
        length = min((it for it in limits if it and it > 0), default=None)
        return Truncation(length, keep_end=self.args.truncation_mode == "keep_end")


def tokenised(tokenising: Tokenising, args: KTOConfig, dataset: object, name: str, use: Use) -> ExampleSet:
    """Make an example of each answer, with 1 or 0 as its field `label`, and say how the two kinds are balanced."""
    recipe = tokenising.recipe(labelled_formats(args.as_chat))
    truncation = replace(recipe.truncation, max_prompt_length=args.max_prompt_length)
    examples = tokenising.examples(dataset, name, use, replace(recipe, truncation=truncation, keeps_cut_off=True))
    if isinstance(examples, Tokenised) and examples.summary:
        summary, good = examples.summary, sum(int(it.fields[LABEL]) for it in examples.items)
        summary |= {"desirable_rows": good, "undesirable_rows": len(examples.items) - good}
        if use == "train":
            summary["tree_tokens"] = tree_tokens(examples.items, summary["tokens"], _order(examples, args))
            tell_balance(examples.table.name, good, summary["undesirable_rows"], args)
        elif use == "eval" and good in (0, len(examples.items)):
            kind = "good" if good else "bad"
            log.warning(f"{examples.table.name} has only {kind} answers, so its evaluation gives no rewards/margins.")
    elif use == "train":
        labels = [int(it.fields[LABEL]) for it in examples.sample(_STREAMED_ROWS_COUNTED)]
        tell_balance(f"{name}, in its first rows", sum(labels), len(labels) - sum(labels), args)
    return examples


def _order(examples: Tokenised, args: KTOConfig) -> StepOrder:
    items = examples.items
    assert isinstance(items, Store)
    usual = len(items), args._step_size, args._order_seed, True, args.dataloader_drop_last
    if args.train_sampling_strategy == "sequential":
        return ShuffledOnce(*usual, row_numbers=[row for row, _ in outline(items)])
    # With the same steps in each epoch, dataloader_drop_last would always leave out the same rows.
    return ByPrompt(*usual, prompts=items.prompt_keys, is_redrawn=args.dataloader_drop_last or not args._estimates_kl)
