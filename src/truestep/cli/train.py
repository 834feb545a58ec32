"""The commands that train, and `truestep verify`."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from truestep.checkpoint.finding import tracker_ids
from truestep.checkpoint.lock import locked
from truestep.checkpoint.saving import Saver
from truestep.cli.inputs import read_inputs
from truestep.cli.job import Job
from truestep.cli.methods import METHODS
from truestep.compat.model_config import quantization_config
from truestep.config.base import changed_names, notes_on_unused, own_values
from truestep.data.reading.tables import is_hub_name
from truestep.distributed.joining import join
from truestep.models.adapters import peft
from truestep.models.stored_adapter import StoredAdapter
from truestep.tracking.console import show_messages
from truestep.tracking.session import Session
from truestep.trainers.record import record_of

log = logging.getLogger(__name__)


def train(job: Job) -> int:
    """Run a job under its lock and trackers, which open before anything is loaded so that they see an early crash."""
    show_messages()
    args, processes = job.settings, join()
    if job.nproc_per_node and processes.size > 1 and not args.global_batch_size:
        alone = args._step_size // processes.size
        log.warning(
            f"Your batch size is per device, so a step has {args._step_size:,} examples where one process would take "
            f"{alone:,}. For the same update, give --global_batch_size {alone} and no gradient_accumulation_steps."
        )
    if job.verifies:  # which writes nothing
        args.use_wandb, args.report_to, args.wandb_init_kwargs = False, None, None
        return _run(job)
    folder, session = args._folder, Session(args, processes)
    with ExitStack() as stack:
        if processes.is_main:
            saver = Saver(folder, may_overwrite=args.overwrite_output_dir)
            saver.check_writable() if args.resume_from_checkpoint else saver.check_folder()
            stack.enter_context(locked(folder))
            session.log_file.open_in(folder)
        session.open(tracker_ids(folder, args.resume_from_checkpoint) if processes.is_main else None)
        session.send(lambda tracker: tracker.start(record_of(args, lora=own_values(job.lora))))
        with session.failing_on_error():
            status = _run(job)
    session.close()
    return status


def trainer_arguments(job: Job) -> dict[str, Any]:
    """Find the data, and gather what the trainer takes besides the model and the settings."""
    train_rows, eval_rows = read_inputs(job)
    for note in _notes_on_unused(job, evaluates=eval_rows is not None):
        log.info(note)
    models = _adapter_arguments(job) | ({"ref_model": job.ref_model} if job.ref_model else {})
    models |= {"reward_funcs": job.rewards} if job.rewards else {}
    return {"train_dataset": train_rows, "eval_dataset": eval_rows, **models}


def _run(job: Job) -> int:
    trainer_class: Callable[..., Any] = METHODS[job.command].trainer
    trainer = trainer_class(job.model, args=job.settings, **(arguments := trainer_arguments(job)))
    if job.verifies:
        return int(not all(row["same"] for row in trainer.verify()))
    trainer.train()
    trainer.save_model(_internal_call=True)  # before an evaluation can fail
    evaluated_steps = {row["step"] for row in trainer.state.log_history if "eval_loss" in row}
    is_due = trainer.state.global_step not in evaluated_steps or job.settings.load_best_model_at_end
    if arguments["eval_dataset"] and is_due:
        trainer.evaluate()
    names = [it.path for it in job.mixture.datasets or () if not it.data_files] or job.data
    datasets = [it for it in ([names] if isinstance(names, str) else names) if is_hub_name(it)]
    trainer.create_model_card(dataset_name=datasets)
    if job.settings.push_to_hub:
        trainer._upload(job.settings._folder, "End of training")  # `push_to_hub` would save it again
    return 0


def _notes_on_unused(job: Job, *, evaluates: bool) -> Iterator[str]:
    """Yield a note on each given setting that a script might act on, but the command does not."""
    yield from notes_on_unused(job.lora)
    args = job.settings
    if args.do_eval and not evaluates:
        yield "do_eval has no effect without --eval_data, --eval_fraction or --dataset_test_split."
    if args.do_predict:
        yield "do_predict has no effect: the command makes no predictions."
    if not args.push_to_hub and (idle := [name for name in changed_names(args) if name.startswith("hub_")]):
        yield f"{', '.join(idle)} has no effect without push_to_hub."


def _adapter_arguments(job: Job) -> dict[str, Any]:
    lora, arguments = job.lora, {}
    if lora.use_peft:
        is_continued = bool(StoredAdapter.find(os.path.expanduser(job.model), {"revision": lora.model_revision}))
        arguments["peft_config"] = peft().LoraConfig(**lora._lora_options(changed_only=is_continued))
    if lora.load_in_4bit or lora.load_in_8bit:
        compute_dtype = "bfloat16" if job.settings.bf16 else lora.dtype
        arguments["quantization_config"] = quantization_config(lora, compute_dtype)
    return arguments
