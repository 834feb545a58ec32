"""Settings, from those that every trainer has to those of a trainer for any model."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from truestep.config import upstream
from truestep.config.derived import DerivedProperties
from truestep.config.optimizers import OF_ADAM, OPTIMIZERS, REFUSED, optimizer_conflicts
from truestep.config.values import Field, setting
from truestep.distributed.launch import current_launch, is_asked_by_accelerate, process_count
from truestep.errors import InputError

Interval = Literal["no", "steps", "epoch"]
Schedule = Literal[
    "linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt",
    "reduce_lr_on_plateau", "cosine_with_min_lr", "cosine_warmup_with_min_lr", "warmup_stable_decay", "greedy",
]  # fmt: skip
if TYPE_CHECKING:
    OptimizerName = str
else:
    OptimizerName = Literal[*OPTIMIZERS]
LogLevel = Literal["passive", "detail", "debug", "info", "warning", "error", "critical"]
_TOPIC_FROM = {
    "output_dir": "output and checkpoints",
    "per_device_train_batch_size": "steps",
    "optim": "loss and optimizer",
    "use_cpu": "device and processes",
    "logging_strategy": "logging",
    "eval_strategy": "evaluation",
    "save_strategy": "output and checkpoints",
    "push_to_hub": "the Hub",
    "do_train": "for scripts",
}
_ONCE_NONE = ("full_determinism", "save_on_each_node", "ignore_data_skip", "restore_callback_states_from_checkpoint")
"""Switches that earlier releases held as None, and so wrote in pickles and through `asdict`."""
SCHEDULES_ON_A_METRIC = ("reduce_lr_on_plateau", "greedy")
SCHEDULES_WITHOUT_OPTIONS = ("linear", "constant", "constant_with_warmup")


@dataclass
class RunArguments(DerivedProperties):
    """The settings that every trainer has."""

    _upstream_settings = upstream.RUN
    _trial_name = ""
    """The trial of a search that is being run, which has a folder and a tracker run of its own."""

    output_dir: str | None = setting("trainer_output", "Folder for the model, checkpoints and metrics.")
    _: KW_ONLY
    overwrite_output_dir: bool = setting(False, "Allow replacing the weights that an earlier run left in a folder.")

    per_device_train_batch_size: int = setting(
        8, "Examples for a process at a time. Bounds memory, but on a GPU only in `Trainer`.", least=1
    )
    gradient_accumulation_steps: int = setting(1, "Multiplies the number of examples in a step.", least=1)
    global_batch_size: int | None = setting(
        None, "Examples in a step, in place of the per-device size times accumulation times processes.", least=1
    )
    num_train_epochs: float = setting(3.0, "Passes over the data; may be a fraction.", above=0)
    max_steps: int = setting(-1, "Steps to take, in place of `num_train_epochs`; -1 leaves it to that.", least=-1)
    train_sampling_strategy: Literal["random", "sequential"] = setting("random", "Order of the examples in an epoch.")
    dataloader_drop_last: bool = setting(False, "Leave out an epoch's last step if it is short.")
    seed: int = setting(42, "Seeds dropout, new weights and the order of the data.", least=0, below=2**32)
    data_seed: int | None = setting(None, "Seeds the order of the data, in place of `seed`.", least=0, below=2**32)
    full_determinism: bool = setting(False, "Have PyTorch use only deterministic algorithms, in the whole process.")

    optim: OptimizerName = setting("adamw_torch_fused", "The optimizer. Most need a package of their own.")
    optim_args: dict[str, Any] | str | None = setting(
        None, "Its further arguments, as in `momentum=0.9,nesterov=True`."
    )
    optim_target_modules: list[str] | None = setting(
        None, "The Linear layers that GaLore or APOLLO projects: parts of names, regular expressions, or `all-linear`."
    )
    learning_rate: float = setting(5e-5, "Peak learning rate.", least=0)
    weight_decay: float = setting(0.0, "Weight decay; norms and biases are spared.", least=0)
    adam_beta1: float = setting(0.9, "AdamW's decay of the mean gradient.", least=0, below=1)
    adam_beta2: float = setting(0.999, "AdamW's decay of the mean squared gradient.", least=0, below=1)
    adam_epsilon: float = setting(1e-8, "Added to AdamW's denominator.", above=0)
    max_grad_norm: float | None = setting(1.0, "Clip the step's gradient to this norm; 0 turns clipping off.", least=0)
    lr_scheduler_type: Schedule = setting("linear", "One of transformers' schedules.")
    lr_scheduler_kwargs: dict[str, Any] | None = setting(None, "Further arguments of the schedule.")
    warmup_steps: float = setting(0.0, "Steps of linear warm-up; below 1, a share of all steps.", least=0)
    neftune_noise_alpha: float | None = setting(None, "Add noise of this size to the embeddings (NEFTune).", least=0)
    router_aux_loss_coef: float | None = setting(
        None, "Weight of a mixture of experts' balancing loss. Unset: the model's own.", least=0
    )
    skip_non_finite_steps: bool = setting(False, "Skip and count a step whose loss or gradient is not finite.")

    use_cpu: bool = setting(False, "Train on the CPU even where there is a GPU.")
    bf16: bool | None = setting(False, "Compute in bfloat16. None: where the device is fast at it.")
    fp16: bool = setting(False, "Compute in float16, with loss scaling.")
    tf32: bool | None = setting(None, "Multiply fp32 matrices in TF32, on a GPU that can. Unset: as PyTorch is set.")
    gradient_checkpointing: bool | None = setting(None, "Recompute activations in the backward pass, to save memory.")
    gradient_checkpointing_kwargs: dict[str, Any] | None = setting(None, "Passed to `torch.utils.checkpoint`.")
    activation_checkpointing: bool | None = setting(None, "The newer name of `gradient_checkpointing`.")
    activation_checkpointing_kwargs: dict[str, Any] | None = setting(
        None, "The newer name of `gradient_checkpointing_kwargs`."
    )
    torch_empty_cache_steps: int | None = setting(None, "Steps between releases of a GPU's cached memory.", least=1)

    fsdp: bool | str | None = setting(None, "Shard weights, gradients and optimizer state across ranks, with FSDP2.")
    ddp_timeout: float = setting(1800, "Seconds to wait for a process that is alive but does not come.", above=0)

    logging_strategy: Interval = setting("steps", "When to log training metrics.")
    logging_steps: float = setting(500, "Steps between logs; below 1, a share of all steps.", least=0)
    logging_first_step: bool = setting(False, "Log step 1 too.")
    log_level: LogLevel = setting("passive", "Of truestep's messages on rank 0. `passive` leaves its logger alone.")
    log_level_replica: LogLevel = setting("warning", "What `get_process_log_level()` gives on the other processes.")
    disable_tqdm: bool | None = setting(None, "Print plain lines in place of the progress bar.")
    report_to: list[Any] | None = setting(
        None, "Trackers: wandb, tensorboard, mlflow, all or none. Unset: W&B, if you have a run open."
    )
    use_wandb: bool | None = setting(None, "Turn W&B on or off, whatever `report_to` and WANDB_DISABLED say.")
    run_name: str | None = setting(None, "The run's name in trackers and in the report.")
    wandb_init_kwargs: dict[str, Any] | None = setting(None, "Passed to `wandb.init`.")
    sample_prompts: list[str] | None = setting(None, "Prompts to answer at each evaluation, for the report.")
    sample_max_new_tokens: int = setting(64, "Limits each of those answers.", least=1)
    eval_strategy: Interval = setting("no", "When to evaluate during training.")
    eval_steps: float | None = setting(None, "Steps between evaluations. Unset or 0: `logging_steps`.", least=0)
    eval_delay: float = setting(0.0, "Steps or epochs, by `eval_strategy`, before the first evaluation.", least=0)
    eval_on_start: bool = setting(False, "Evaluate before step 1.")
    per_device_eval_batch_size: int = setting(8, "Examples evaluated at a time. Bounds memory likewise.", least=1)
    save_strategy: Literal["no", "steps", "epoch", "best"] = setting("steps", "When to write a `checkpoint-N/`.")
    save_steps: float = setting(500, "Steps between checkpoints; below 1, a share of all; 0, only the last.", least=0)
    save_total_limit: int | None = setting(None, "Keep only this many of the run's newest checkpoints.", least=1)
    save_only_model: bool = setting(False, "Leave out of checkpoints what only resuming needs.")
    save_on_each_node: bool = setting(False, "Write models and checkpoints on every host, where they share no folder.")
    resume_from_checkpoint: bool | str | None = setting(
        None, "Go on from the newest checkpoint, if any, or from this one."
    )
    ignore_data_skip: bool = setting(False, "Resume at the start of the epoch's data, not at the run's place in it.")
    restore_callback_states_from_checkpoint: bool = setting(
        False, "On resuming, give callbacks their stored arguments too. Their attributes are always restored."
    )
    allow_changed: list[Literal["data", "batch", "reference", "base", "teacher"]] | None = setting(
        None, "What may differ from the checkpoint that is resumed."
    )
    metric_for_best_model: str | None = setting(None, "The eval metric that says which checkpoint is best.")
    greater_is_better: bool | None = setting(None, "Of that metric. Unset: yes, unless its name ends in `loss`.")
    load_best_model_at_end: bool = setting(False, "Save each new best, and end training with the best weights.")

    push_to_hub: bool = setting(False, "Upload the model to the Hugging Face Hub whenever it is saved.")
    hub_model_id: str | None = setting(None, "The repository, as `owner/name`. Unset: named after `output_dir`.")
    hub_strategy: Literal["end", "every_save", "checkpoint", "all_checkpoints"] = setting(
        "every_save", "Which checkpoints' models are uploaded during training, and where to."
    )
    hub_private_repo: bool | None = setting(None, "Upload only to a private repository. Unset: the Hub's default.")
    hub_revision: str | None = setting(None, "The branch to upload to.")
    hub_always_push: bool = setting(False, "Upload a checkpoint's model even if a newer one is already waiting.")
    hub_token: str | None = setting(None, "For uploads. Unset: HF_TOKEN, or your stored login.", is_secret=True)

    do_train: bool = setting(False, "For your script to read. The command line always trains.")
    do_eval: bool = setting(False, "For your script to read. An `eval_strategy` turns it on.")
    do_predict: bool = setting(False, "For your script to read.")

    @property
    def _folder(self) -> Path:
        return self._top_folder / self._trial_name

    @property
    def _top_folder(self) -> Path:
        return Path(self.output_dir or "trainer_output").expanduser()

    @property
    def _step_size(self) -> int:
        return self.global_batch_size or self._implied_step_size

    @property
    def _stride(self) -> tuple[int, int]:
        """The rows that are drawn together, and the steps that they serve."""
        return self._step_size, 1

    @property
    def _implied_step_size(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * process_count()

    @property
    def _shards(self) -> bool:
        return bool(self.fsdp) or is_asked_by_accelerate("ACCELERATE_USE_FSDP")

    @property
    def _is_sharded(self) -> bool:
        return self._shards and current_launch().size > 1

    @property
    def _checkpoints_activations(self) -> bool:
        by_launcher = self._shards and is_asked_by_accelerate("FSDP_ACTIVATION_CHECKPOINTING")
        return bool(self.gradient_checkpointing or self.activation_checkpointing or by_launcher)

    @property
    def _refuses_checkpointing(self) -> bool:
        return False in (self.gradient_checkpointing, self.activation_checkpointing)

    def validate(self) -> None:
        if isinstance(fsdp := cast(object, self.fsdp), str | list | tuple):  # transformers takes words in any order
            words = fsdp.split() if isinstance(fsdp, str) else [str(getattr(it, "value", it)) for it in fsdp]
            self.fsdp = " ".join(sorted(words, reverse=True)) or False
        if cast(str, self.train_sampling_strategy) == "group_by_length":
            self.train_sampling_strategy, self.group_by_length = "random", True
        vars(self).update({name: False for name in _ONCE_NONE if getattr(self, name) is None})
        vars(self).update(self._given_before)
        self._given_before = {}
        epochs = self.num_train_epochs
        try:
            super().validate()
        except InputError as error:
            if (name := str(getattr(self.optim, "value", self.optim))) in REFUSED:
                raise InputError(f"optim={name!r} is not supported: {REFUSED[name]}.\n{error}") from None
            raise
        self.num_train_epochs = epochs if type(epochs) is int else self.num_train_epochs
        self._read_as_in_transformers()

    @property
    def _order_seed(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed

    def _conflicts(self) -> Iterator[str]:
        if self.max_steps == 0:
            yield "max_steps must be at least 1, or -1 to go by num_train_epochs."
        follows_logging = self.eval_strategy == "steps" and not self.eval_steps
        if not self.logging_steps and (self.logging_strategy == "steps" or follows_logging):
            yield "logging_steps must be above 0 where logs or evaluations go by it."
        if self.gradient_accumulation_steps != 1 and (product := self._implied_step_size) != self._step_size:
            processes = f" times {size} processes" if (size := process_count()) > 1 else ""
            yield (
                f"global_batch_size is {self.global_batch_size}, but per_device_train_batch_size times "
                f"gradient_accumulation_steps{processes} is {product}. Leave gradient_accumulation_steps unset."
            )
        known = ("wandb", "tensorboard", "mlflow", "all", "none")
        if unknown := [it for it in self.report_to or () if isinstance(it, str) and it not in known]:
            yield f"report_to takes {', '.join(known)} and objects with a `log` method, not {unknown[0]!r}."
        if self.fsdp not in (None, True, False, "full_shard", "full_shard auto_wrap"):
            yield f"fsdp must be true, false, 'full_shard' or 'full_shard auto_wrap', not {self.fsdp!r}."
        yield from optimizer_conflicts(self)
        if self.push_to_hub and self.hub_model_id and not re.fullmatch(r"([\w.-]+/)?[\w.-]+", self.hub_model_id):
            yield "hub_model_id must be `name` or `owner/name`, of letters, digits, `-`, `_` and `.`."
        for suffix in ("", "_full_eval"):
            if getattr(self, f"bf16{suffix}") and getattr(self, f"fp16{suffix}"):
                yield f"bf16{suffix} and fp16{suffix} cannot both be set."
        for old in ("gradient_checkpointing", "gradient_checkpointing_kwargs"):
            new = old.replace("gradient", "activation")
            values = getattr(self, old), getattr(self, new)
            if None not in values and values[0] != values[1]:
                yield f"{old} and {new} are one setting, but have different values."
        for name in ("warmup_steps", "logging_steps", "eval_steps", "save_steps"):
            if (steps := getattr(self, name)) and steps > 1 and steps % 1:
                yield f"{name} must be a whole number, or a share below 1, not {steps}."
        if self.eval_strategy == "no" and (self.load_best_model_at_end or self.save_strategy == "best"):
            yield "load_best_model_at_end and save_strategy='best' need an eval_strategy, to tell which model is best."
        if self.load_best_model_at_end and self.save_strategy == "no":
            yield "load_best_model_at_end needs checkpoints, but save_strategy is 'no'."
        yield from self._schedule_conflicts()

    def _unused(self) -> Iterator[str]:
        kind, schedule = OPTIMIZERS[self.optim], self.lr_scheduler_type
        if self.warmup_steps and schedule in ("constant", *SCHEDULES_ON_A_METRIC) and "warmup_steps" not in kind.reads:
            yield f"warmup_steps has no effect: the {schedule} schedule has no warm-up, unlike constant_with_warmup."
        if schedule in SCHEDULES_WITHOUT_OPTIONS and self.lr_scheduler_kwargs:
            yield from self._unused_with("lr_scheduler_type", "lr_scheduler_kwargs")
        if self.eval_strategy != "steps":
            yield from self._unused_with("eval_strategy", "eval_steps")
        if self.save_strategy != "steps":
            yield from self._unused_with("save_strategy", "save_steps")
        unread = [name for name in OF_ADAM if name not in kind.reads]
        yield from self._unused_with("optim", *unread, *([] if kind.low_rank else ["optim_target_modules"]))
        if self.place_model_on_device is False:
            yield "place_model_on_device has no effect: the model is put on the device where this process trains."
        if not self.sample_prompts:
            yield from self._unused_with("sample_prompts", "sample_max_new_tokens")

    def _schedule_conflicts(self) -> Iterator[str]:
        schedule = f"lr_scheduler_type={self.lr_scheduler_type!r}"
        if self.lr_scheduler_type in SCHEDULES_ON_A_METRIC and self.eval_strategy == "no":
            yield f"{schedule} follows an eval metric, so it needs an eval_strategy."


def by_topic(fields: Iterable[Field]) -> dict[str, dict[str, Field]]:
    """Group the fields of `RunArguments`, which declares them a topic at a time."""
    topics: dict[str, dict[str, Field]] = {}
    topic = ""
    for field in fields:
        topic = _TOPIC_FROM.get(field.name, topic)
        topics.setdefault(topic, {})[field.name] = field
    return topics


@dataclass(kw_only=True)
class TrainingArguments(RunArguments):
    """Settings of `Trainer`, under transformers' names. Each argument is a field with its help; see docs/settings.md.

    Example:
        TrainingArguments("runs/classifier", learning_rate=2e-5, global_batch_size=32, eval_strategy="epoch")
    """

    loss_averages_over: Literal["auto", "label_tokens", "shifted_label_tokens", "examples", "nothing"] = setting(
        "auto", "What a model's or your own loss is the mean over; `nothing` for a sum. `auto` measures it."
    )
    label_smoothing_factor: float = setting(0.0, "Smooth the labels of a cross-entropy loss.", least=0, below=1)
    label_names: list[str] | None = setting(None, "The keys of a batch that are labels. Unset: read from `forward`.")
    remove_unused_columns: bool = setting(True, "Give the collator only the columns that `forward` names.")
    dataloader_num_workers: int = setting(0, "Processes that load and collate rows; never changes the step.", least=0)
    dataloader_prefetch_factor: int | None = setting(None, "Steps that each worker prepares ahead.", least=1)
    dataloader_multiprocessing_context: Literal["fork", "forkserver", "spawn"] | None = setting(
        None, "How workers are started."
    )
    torch_compile: bool = setting(False, "Run the model through `torch.compile`.")
    torch_compile_backend: str | None = setting(None, "Its backend; implies `torch_compile`.")
    torch_compile_mode: str | None = setting(None, "Its mode; implies `torch_compile`.")

    prediction_loss_only: bool = setting(False, "Evaluate the loss alone, even with a `compute_metrics`.")
    eval_do_concat_batches: bool = setting(True, "Pad and join the batches' predictions, or else keep a list.")
    eval_use_gather_object: bool = setting(False, "Predictions and labels are lists, with an object for each example.")
    batch_eval_metrics: bool = setting(False, "Call `compute_metrics` on each batch, with `compute_result`.")
    include_for_metrics: list[Literal["inputs", "loss"]] | None = setting(
        cast(Any, ()), "Give `compute_metrics` these too."
    )
    predict_with_generate: bool = setting(False, "Predictions are generated tokens, not logits.")
    generation_max_length: int | None = setting(None, "Limits what is generated, not counting a prompt.", least=1)
    generation_num_beams: int | None = setting(None, "Beams to generate with.", least=1)
    generation_config: Any | None = setting(
        None, "A `GenerationConfig`, or its file, folder or hub name, for the model."
    )

    def _read_as_in_transformers(self) -> None:
        super()._read_as_in_transformers()
        if self._compiles:
            self._derive("torch_compile", True)

    @property
    def _compiles(self) -> bool:
        return bool(self.torch_compile or self.torch_compile_backend or self.torch_compile_mode)

    def _unused(self) -> Iterator[str]:
        yield from super()._unused()
        if not self.predict_with_generate:
            yield from self._unused_with("predict_with_generate", "generation_max_length", "generation_num_beams")

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        for name in ("dataloader_prefetch_factor", "dataloader_multiprocessing_context"):
            if getattr(self, name) and not self.dataloader_num_workers:
                yield f"{name} needs dataloader_num_workers above 0."


@dataclass(kw_only=True)
class Seq2SeqTrainingArguments(TrainingArguments):
    """Settings of `Seq2SeqTrainer`. Its arguments are those of `TrainingArguments`, which include generation's.

    Example:
        Seq2SeqTrainingArguments("runs/summaries", predict_with_generate=True, generation_max_length=64)
    """

    _upstream_settings = upstream.RUN | upstream.without_effect(
        upstream.RUN["group_by_length"].reason, sortish_sampler=False
    )
