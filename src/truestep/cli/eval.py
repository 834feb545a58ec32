"""`truestep eval`: a model's figures on a file, row by row and beside a baseline."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, dataclass, fields
from typing import Literal

from truestep.config.values import setting
from truestep.distributed.launch import current_launch
from truestep.errors import InputError

log = logging.getLogger(__name__)

_AS_TRAINED = "Unset: as the model's run had it."


@dataclass
class Eval:
    model: str = setting("", "Hub name, run's folder, adapter or checkpoint. Required.")
    baseline: str | None = setting(None, "The same for a model to compare it with.")
    data: str | list[str] = setting("", "Files, folders, globs or a hub dataset. Required.")
    held_out: bool = setting(False, "Take only the rows of `data` that the run held out with --eval_fraction.")
    generate: bool = setting(False, "Also answer each prompt greedily, and count the exact matches.")
    max_new_tokens: int | None = setting(
        None, "The most tokens in an answer; implies --generate. Unset: as the run sampled, or else 256.", least=1
    )
    reward_funcs: list[str] | None = setting(None, "Read the rows as prompts, and reward the answers, as grpo does.")
    json: bool = setting(False, "Print each row as a line of JSON, and nothing else. The totals go to standard error.")
    output: str | None = setting(None, "The page to write. Unset: a new eval-MODEL.html in the current folder.")
    run_dir: str | None = setting(None, "The folder of the model's run, if the model is elsewhere, as a merged one is.")
    method: Literal["sft", "dpo", "kto", "grpo"] | None = setting(
        None, "Read the rows as this command does. Unset: told by the rows and the run."
    )
    columns: str | dict[str, str] | None = setting(None, f"Which column plays which role. {_AS_TRAINED}")
    encoding: str | None = setting(None, f"Of data files with no byte order mark. {_AS_TRAINED}")
    as_chat: bool | None = setting(None, f"Put text into the chat template. {_AS_TRAINED}")
    max_length: int | None = setting(None, f"Cut sequences at this many tokens. {_AS_TRAINED}", least=2)
    truncation_mode: Literal["keep_start", "keep_end"] | None = setting(None, f"Which end stays. {_AS_TRAINED}")
    on_bad_row: Literal["error", "skip"] | None = setting(None, f"What an unreadable row leads to. {_AS_TRAINED}")
    dataset_text_field: str | None = setting(None, f"The field that holds plain text. {_AS_TRAINED}")
    completion_only_loss: bool | None = setting(None, f"Score only the completion. {_AS_TRAINED}")
    assistant_only_loss: bool | None = setting(None, f"Score only the assistant's turns. {_AS_TRAINED}")
    chat_template_path: str | None = setting(None, "A model or a .jinja file whose chat template both models get.")
    dataset_config: str | None = setting(None, "The configuration of a hub dataset.")
    dataset_test_split: str | None = setting(None, "The split of a hub or saved dataset. Unset: test or validation.")
    dtype: Literal["float32", "bfloat16", "float16"] = setting("float32", "To load and run the models in.")
    use_cpu: bool = setting(False, "Leave any GPU unused.")
    trust_remote_code: bool = setting(False, "Allow the models' repositories to run their own code.")

    def run(self) -> int:
        if current_launch().size > 1:
            raise InputError("`truestep eval` runs as one process. Start it without a launcher.")
        from truestep.comparing.evaluation import Evaluation, Request
        from truestep.comparing.page import check_output, page_of, write_page
        from truestep.comparing.printing import print_results
        from truestep.comparing.summary import sections_of
        from truestep.tracking.console import show_messages

        show_messages()
        path, flags = check_output(self.output) if self.output else None, asdict(self)
        own = {it.name: flags.pop(it.name) for it in fields(Request) if it.name in flags}
        settings = {name: it for name, it in flags.items() if it is not None and name not in ("json", "output")}
        with _warnings() as warnings, redirect_stdout(sys.stderr):  # a reward function may print
            evaluation = Evaluation(Request(**own, settings=settings))
            results = evaluation.results()
        sections = sections_of(results, evaluation.subjects[0].statistics)
        print_results(results, sections, as_json=self.json)
        page = page_of(evaluation.table.name, evaluation.subjects, results, sections, list(warnings))
        try:
            log.info(f"Wrote {write_page(page, path, self.model)}.")
        except InputError as error:
            if path:
                raise
            log.warning(error)  # nobody has asked for the page
        return 0


@contextmanager
def _warnings() -> Iterator[dict[str, None]]:
    """Collect the warnings, each once, so that whoever is sent the page sees them too."""
    found: dict[str, None] = {}

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            found[record.getMessage()] = None

    logger = logging.getLogger("truestep")
    logger.addHandler(collector := Collector(logging.WARNING))
    try:
        yield found
    finally:
        logger.removeHandler(collector)
