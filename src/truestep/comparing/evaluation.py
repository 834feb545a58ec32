"""The course of `truestep eval`: read the rows for each model, check them, and then run one model after the other."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from truestep.comparing import overlap, reading
from truestep.comparing.figures import Result, results_of
from truestep.comparing.rows import Row, answer_column_among, rows_of
from truestep.comparing.runs import PastRun, with_weights
from truestep.comparing.subject import Subject
from truestep.config.sampling import SamplingArguments
from truestep.data.reading.tables import Reading, Table, read_table
from truestep.data.seen_prompts import SeenPrompts
from truestep.distributed.launch import choose_device
from truestep.errors import InputError
from truestep.models.loading import ModelSource
from truestep.models.precision import Precision
from truestep.quieting import quiet
from truestep.tracking.report import read_record

log = logging.getLogger(__name__)

_NEW_TOKENS, _BETA = 256, 0.1
_OF_A_TRAINING_SET = ("packing", "packing_strategy", "shuffle_dataset", "seed", "data_seed", "weight_column")
_OF_STOPPING = ("stop_strings", "eos_token_id")
_ON_HOW_MODELS_RUN = ("truestep.models", "truestep.rollout", "truestep.scoring", "truestep.tasks")


@dataclass(frozen=True, kw_only=True)
class Request:
    """The command's flags, which describe each field."""

    model: str
    baseline: str | None
    data: str | list[str]
    run_dir: str | None
    held_out: bool
    method: str | None
    generate: bool
    max_new_tokens: int | None
    reward_funcs: list[str] | None
    dataset_config: str | None
    dataset_test_split: str | None
    dtype: str
    use_cpu: bool
    trust_remote_code: bool
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The flags that were given of those that decide a row's tokens."""


class Evaluation:
    """Checks all that it can when it is built. No weights are loaded until `results`."""

    def __init__(self, request: Request) -> None:
        request = replace(
            request,
            model=with_weights(request.model, "--model"),
            baseline=request.baseline and with_weights(request.baseline, "--baseline"),
        )
        self._request, self._precision = request, Precision(choose_device(use_cpu=request.use_cpu))
        folder = Path(request.run_dir).expanduser() if request.run_dir else None
        self._run = run = PastRun(folder, read_record(folder)) if folder else PastRun.of(request.model)
        self._recorded = run.settings if run else {}
        table = self._table()
        taken = self._taken_from_the_run(table)
        self.method = self._method(table, taken | dict(request.settings))
        self._settings = self._settled(taken)
        self._rewards = self._reward_funcs()
        answer_column = self._answer_column(table) if self.method == "grpo" else None

        self.subjects = [self._subject(request.model, "--model", self._settings)]
        seen = (run.seen() or self._recovered(run, table)) if run else None
        self.table = overlap.held_out_of(table, run, seen) if request.held_out else table
        self.subjects[0].read(self.table, self._rewards)
        self._rows = rows_of(self.subjects[0].examples, self.method, answer_column)
        found = self.subjects[0].examples.prompt_keys.tolist()
        if request.held_out and seen and (lost := set(seen.held_out.tolist()).difference(found)):
            log.warning(f"{len(lost):,} of the prompts that the run held out are not among these rows.")
        self._sampling = self._greedy(self._rows)
        self._marks = [self._trained_on(request.model, run, seen)]
        if request.baseline:
            self.subjects.append(baseline := self._baseline(request.baseline))
            self._read_beside_the_model(baseline)
            theirs = PastRun.of(baseline.name)
            self._marks.append(self._trained_on(baseline.name, theirs, theirs.seen() if theirs else None))

    def results(self) -> list[Result]:
        with quiet(*_ON_HOW_MODELS_RUN, below=logging.WARNING):
            for subject in self.subjects:
                subject.evaluate(self._rows, self._sampling)
        of_preferences = self._recorded if self._run and self._run.method in ("dpo", "kto") else {}
        return results_of(self._rows, self.subjects, self._marks, of_preferences.get("beta") or _BETA)

    def _table(self) -> Table:
        request, settings = self._request, self._recorded | dict(self._request.settings)
        expected = (*reading.roles_of(settings).values(), settings.get("dataset_text_field", "text"))
        splits = ("train",) if request.held_out else ("test", "validation")
        how = Reading(settings.get("encoding"), expected, request.dataset_test_split, splits, request.dataset_config)
        return read_table(request.data, "--data", how)

    def _taken_from_the_run(self, table: Table) -> dict[str, Any]:
        given = self._request.settings
        left = {"columns", "dataset_text_field"} if given.keys() & {"columns", "dataset_text_field"} else set()
        return {name: it for name, it in reading.fitting(self._recorded, table).items() if name not in {*given, *left}}

    def _method(self, table: Table, settings: Mapping[str, Any]) -> str:
        request = self._request
        is_reward_model = self._is_reward_model(request.model, "--model")
        if request.baseline and self._is_reward_model(request.baseline, "--baseline") != is_reward_model:
            one, other = (request.model, request.baseline)[:: 1 if is_reward_model else -1]
            raise InputError(f"{one} is a reward model and {other} is not, so they have no figure in common.")
        if is_reward_model:
            return "reward"
        if request.method or request.reward_funcs:
            return request.method or "grpo"
        return reading.method_for(table, settings, self._run.method if self._run else None)

    def _is_reward_model(self, name: str, flag: str) -> bool:
        source = ModelSource(name, flag, None, self._request.trust_remote_code, is_for_merging=True)
        if source.adapter:
            return source.adapter.is_of_a_classifier
        return "SequenceClassification" in str(source.config.architectures)

    def _settled(self, taken: dict[str, Any]) -> dict[str, Any]:
        """Join the run's settings with the flags, and refuse a flag that the method does not read."""
        request, method, run = self._request, self.method, self._run
        idle = [name for name in request.settings if name not in reading.known_to(method, request.settings)]
        idle += ["reward_funcs"] * bool(request.reward_funcs and method != "grpo")
        idle += [it for it in ("generate", "max_new_tokens", "method") if method == "reward" and getattr(request, it)]
        if idle:
            raise InputError(f"--{idle[0]} has no effect on rows that are read as `truestep {method}` reads them.")
        taken = reading.known_to(method, taken)
        if run and taken:
            named = ", ".join(f"{name}={it!r}" for name, it in taken.items())
            log.info(f"The rows are read as in {run.folder}, with {named}.")
        if run and "formatting_func" in str(run.train_summary.get("format")):
            log.warning(f"{run.folder} was trained with a formatting_func, which is not applied here.")
        return taken | dict(request.settings)

    def _reward_funcs(self) -> list[str]:
        run = self._run
        if self._request.reward_funcs or self.method != "grpo" or not (run and run.record.get("reward_funcs")):
            return self._request.reward_funcs or []
        if built_in := run.built_in_rewards:
            log.info(f"The rewards are those of the run: {', '.join(built_in)}.")
            self._settings["reward_weights"] = self._recorded.get("reward_weights")
        else:
            log.warning(
                f"The run's rewards, {run.record['reward_funcs']}, are computed only if --reward_funcs names them."
            )
        return built_in

    def _answer_column(self, table: Table) -> str | None:
        """Take the answer's column out of `columns`, since the reader of prompts has no such role."""
        self._settings["columns"] = roles = reading.roles_of(self._settings)
        if column := answer_column_among(reading.columns_in(table), roles.pop("completion", None)):
            log.info(f"The answers are compared with the column {column!r}.")
        elif not self._rewards:
            log.warning("The rows have no answers and there are no --reward_funcs, so nothing judges what is written.")
        return column

    def _subject(self, name: str, flag: str, settings: Mapping[str, Any], method: str | None = None) -> Subject:
        request, method = self._request, method or self.method
        loading: Any = {"model_init_kwargs": {"dtype": request.dtype}, "trust_remote_code": request.trust_remote_code}
        args = reading.READERS[method].config(**reading.known_to(method, settings), **loading)
        subject = Subject(name, flag, method, args, self._precision)
        if subject.lm.tokenising.day and self._run and self._run.day:
            subject.lm.tokenising.day = self._run.day
        return subject

    def _baseline(self, name: str) -> Subject:
        model, baseline = self.subjects[0], self._subject(name, "--baseline", self._settings)
        if os.path.realpath(name) == os.path.realpath(model.name):
            log.warning(f"--baseline is --model, so {name} is compared with itself.")
        is_chat = "chat template" in model.statistics.description
        if is_chat and baseline.lm.tokenizer and not baseline.lm.tokenizer.chat_template:
            log.warning(f"{name} has no chat template, so it is given that of {model.name}, which is new to it.")
            return self._subject(name, "--baseline", self._settings | {"chat_template_path": model.name})
        return baseline

    def _read_beside_the_model(self, baseline: Subject) -> None:
        """Tokenise the rows again, and warn only of what is new."""
        model = self.subjects[0]
        if "tokens" in model.statistics.styles and model.lm.tokenizer and baseline.lm.tokenizer:
            ours, theirs = (it.lm.tokenizer.get_vocab() for it in (model, baseline))
            if any(ours.get(token, number) != number for token, number in theirs.items()):
                raise InputError(f"The rows are token ids, and {baseline.name} has another tokenizer. Give their text.")
        try:
            with quiet("truestep"):
                baseline.read(self.table, self._rewards)
        except InputError as error:
            raise InputError(f"--baseline {baseline.name}: {error}") from None
        said = set(model.statistics.warnings())
        for _, sentence in (it for it in baseline.statistics.warnings() if it not in said):
            log.warning(f"{baseline.name}: {sentence}")

    def _recovered(self, run: PastRun, table: Table) -> SeenPrompts | None:
        settings = {name: it for name, it in run.settings.items() if name in (*reading.OF_TOKENS, *_OF_A_TRAINING_SET)}
        try:
            as_trained = self._subject(self._request.model, "--model", settings, run.method)
        except InputError:
            return None
        with quiet("truestep"):
            return overlap.recovered(run, table, as_trained.tokenised)

    def _trained_on(self, name: str, run: PastRun | None, seen: SeenPrompts | None) -> dict[int, bool | None]:
        runs = [(it, seen if it is run else it.seen()) for it in run.lineage()] if run else []
        return overlap.trained_on(name, self._rows, runs)

    def _greedy(self, rows: Mapping[int, Row]) -> SamplingArguments | None:
        request = self._request
        if not (request.generate or request.max_new_tokens or self.method == "grpo"):
            return None
        if not any(it.prompt for it in rows.values()):
            raise InputError(f"--generate needs rows with a prompt, and {self.table.name} has only texts or tokens.")
        of_the_run = self._run.record["settings"] if self._run else {}
        most = request.max_new_tokens or of_the_run.get("max_completion_length") or _NEW_TOKENS
        stops = {name: it for name, it in (of_the_run.get("generation_kwargs") or {}).items() if name in _OF_STOPPING}
        return SamplingArguments(max_completion_length=most, generation_kwargs=stops | {"do_sample": False})
