"""One timed run of one library on rows of one shape, in bf16 with fp32 weights and AdamW."""

from collections import Counter
from contextlib import contextmanager
from itertools import pairwise
from statistics import median
from unittest.mock import patch

import torch
from arithmetic import necessary_work
from equal_sampling import Sampling, sampling_settings
from runs import checkpointing_setting, common_settings, now, peak_gb, watch_autocast
from torch._dynamo.utils import calculate_time_spent
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig, AutoModelForCausalLM, TrainerCallback

import truestep
from gpu_check import plain_loop
from gpu_check.machine import teacher_of
from gpu_check.shapes import steps_of
from truestep.data.examples import TokenSequence
from truestep.scoring.reference.scores import Reference

WARM_UP_STEPS, TIMED_STEPS = 2, 5
LEARNING_RATE = {"SFT": 1e-5, "DPO": 1e-6, "Reward": 1e-6, "KTO": 1e-6, "Distillation": 1e-5, "GRPO": 1e-6}
_STEPS = WARM_UP_STEPS + TIMED_STEPS
_KERNELS_KEPT = 25
_WITH_A_REFERENCE = ("DPO", "KTO")


class Clock(TrainerCallback):
    """Times from the end of one step to the end of the next, and reports when the last timed step has ended."""

    def __init__(self, report, steps, device):
        self.reference_seconds = 0.0
        """What scoring all the steps took, where that is done before step 1."""
        self._report, self._device = report, device
        self._tokens = [sum(row.tokens for row in rows) for rows in steps]
        self._started, self._marks, self._losses = now(device), [], []

    def on_step_begin(self, *_, **__):
        if not self._marks:
            self._marks.append(now(self._device))
            self._report(start_up_seconds=self._marks[0] - self._started)

    def on_step_end(self, *_, **__):
        self._marks.append(now(self._device))
        if len(self._marks) != _STEPS + 1:
            return
        seconds = [after - before for before, after in pairwise(self._marks)]
        reference = self.reference_seconds / sum(self._tokens)
        per_token = [took / tokens + reference for took, tokens in zip(seconds, self._tokens, strict=False)]
        self._report(
            tokens_per_second=1 / median(per_token[WARM_UP_STEPS:]),
            step_seconds=seconds,
            step_tokens=self._tokens[:_STEPS],
            warm_up_seconds=sum(seconds[:WARM_UP_STEPS]),
            compile_seconds=calculate_time_spent()["total_wall_time"],
            reference_seconds=self.reference_seconds,
            peak_gb=peak_gb(self._device),
        )

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self._losses.append(float(logs["loss"]))
            self._report(losses=self._losses[:_STEPS])


class Profiler(TrainerCallback):
    """Profiles the step after the timed ones. It is read after training, so that its failure costs no timing."""

    def __init__(self, device):
        self._device = device
        self._profile = profile(activities=[ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU])

    def on_step_end(self, args, state, control, **_):
        if state.global_step == _STEPS:
            self._profile.start()
        elif state.global_step > _STEPS:
            now(self._device)
            self._profile.stop()

    def findings(self):
        kind = DeviceType.CUDA if self._device == "cuda" else DeviceType.CPU
        seconds, calls = Counter(), Counter()
        for event in self._profile.events():
            if event.device_type == kind and not event.is_user_annotation:
                inside = sum(it.time_range.elapsed_us() for it in event.cpu_children)  # a GPU's kernel has none
                seconds[event.name] += (event.time_range.elapsed_us() - inside) / 1e6
                calls[event.name] += 1
        top = [{"name": it, "seconds": took, "calls": calls[it]} for it, took in seconds.most_common(_KERNELS_KEPT)]
        return {"kernel_seconds": seconds.total(), "kernel_calls": calls.total(), "kernels": top}


def time_truestep(report, model, shape, device):
    """With its defaults, and one more step for the profile."""
    steps = steps_of(shape, _STEPS + 1)
    if shape.suits_the_plain_loop:
        report(**_work_of(model, steps, shape))
    trainer_class, rows = getattr(truestep, f"{shape.method}Trainer"), [it.as_text() for step in steps for it in step]
    args = getattr(truestep, f"{shape.method}Config")("run", **_settings(model, shape, shape.step_size, device))
    clock, profiler = Clock(report, steps, device), Profiler(device)
    with _timing_the_reference(clock, device), _timing_the_sampler(report, "truestep", shape, device) as rewards:
        trainer_class(
            model, args=args, train_dataset=rows, callbacks=[clock, profiler], **rewards, **_adapter(shape)
        ).train()
    if shape.method in _WITH_A_REFERENCE and not clock.reference_seconds:
        raise RuntimeError("The reference was not scored where it is timed, so the speed may leave it out.")
    report(profile=profiler.findings())


def time_peer(report, model, shape, device, trial):
    steps = steps_of(shape, _STEPS + 1)  # as truestep has, since KTO shuffles them all
    torch.backends.cuda.enable_cudnn_sdp(trial.cudnn)
    if trial.library == "trl":
        with _timing_the_sampler(report, "trl", shape, device) as rewards:
            _train_with_trl(report, model, steps, shape, device, trial, rewards)
    else:
        clock, rate = Clock(report, steps, device), LEARNING_RATE[shape.method]
        report(losses=plain_loop.train(model, steps[:_STEPS], shape.method, trial, rate, device, clock))


def _train_with_trl(report, model, steps, shape, device, trial, rewards):
    import datasets
    import trl

    config_class, trainer_class = (getattr(trl, shape.method + part) for part in ("Config", "Trainer"))
    settings = _settings(model, shape, trial.micro_batch, device) | {"max_steps": _STEPS, "disable_tqdm": True}
    settings |= {"output_dir": "run", checkpointing_setting(config_class): trial.checkpointing}
    settings |= {"pad_to_multiple_of": 128 if trial.cudnn else None}  # on an H100, TRL would pad even without cuDNN
    settings |= {"padding_free": True} if trial.padding_free else {}
    rows, more = [row for step in steps for row in step], {"callbacks": [Clock(report, steps, device)], **rewards}
    more |= _adapter(shape)
    if shape.method in _WITH_A_REFERENCE:  # left to itself, TRL would hold it in fp32 and cast it for each micro-batch
        more["ref_model"] = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    if shape.method == "Distillation":
        from given_text import distiller

        trainer = distiller(model, teacher_of(model), [(it.prompt, *it.answers) for it in rows], settings, **more)
    else:
        dataset = datasets.Dataset.from_list([row.as_text() for row in rows])
        trainer = trainer_class(model, args=config_class(**settings), train_dataset=dataset, **more)
    autocasts = watch_autocast(trainer, device)
    trainer.train()
    if autocasts != {True}:
        raise RuntimeError(f"TRL was to compute in bf16, but whether autocast was on is {autocasts}.")


def _settings(model, shape, micro_batch, device):
    """`micro_batch` counts rows, as the step's size does."""
    sizes = (shape.examples_a_row * it for it in (shape.step_size, micro_batch))
    settings = common_settings(*sizes, device, "bf16")
    settings |= sampling_settings(shape.answers[0][0]) if shape.method == "GRPO" else {"max_length": None}
    settings |= {"learning_rate": LEARNING_RATE[shape.method], "lr_scheduler_type": "constant"}
    return settings | ({"teacher_model_name_or_path": teacher_of(model)} if shape.method == "Distillation" else {})


def _adapter(shape):
    if not shape.has_lora:
        return {}
    import peft

    return {"peft_config": peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")}


@contextmanager
def _timing_the_sampler(report, library_name, shape, device):
    """Gives the trainer's further arguments, which only GRPO has."""
    if shape.method != "GRPO":
        yield {}
        return
    sampling = Sampling(library_name, shape.answers[0][0], device)
    with sampling.timed():
        yield {"reward_funcs": sampling.reward}
    report(sampling_seconds=sampling.seconds[WARM_UP_STEPS:_STEPS], completion_tokens=sampling.tokens[:_STEPS])


def _timing_the_reference(clock, device):
    """truestep scores all pairs before step 1 and the peers at each step, so that time is charged to the steps."""
    score = Reference._scores_of

    def timed(*arguments):
        with patch.object(Reference, "_scores_of", score):  # it calls itself for a batch that it halves
            if not clock.reference_seconds:
                score(*arguments)  # as a warm-up
            started = now(device) - calculate_time_spent()["total_wall_time"]
            scored = score(*arguments)
        clock.reference_seconds += now(device) - calculate_time_spent()["total_wall_time"] - started
        return scored

    return patch.object(Reference, "_scores_of", timed)


def _work_of(folder, steps, shape):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))

    def sequences(row):
        return [TokenSequence(row.prompt + it, [False] * len(row.prompt) + [True] * len(it)) for it in row.answers]

    timed = [[it for row in rows for it in sequences(row)] for rows in steps[WARM_UP_STEPS:_STEPS]]
    return necessary_work(model, timed, shape.method == "DPO")
