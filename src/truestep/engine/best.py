"""Which evaluation of a run is the best so far."""

import math

from transformers import TrainerState

from truestep.config.training import SCHEDULES_ON_A_METRIC, RunArguments
from truestep.errors import InputError


def settle_metric(args: RunArguments) -> None:
    """Fill in the defaults on the settings themselves, where callbacks such as early stopping read them."""
    needs_one = args.load_best_model_at_end or args.save_strategy == "best"
    if args.metric_for_best_model is None and (needs_one or args.lr_scheduler_type in SCHEDULES_ON_A_METRIC):
        args.metric_for_best_model = "loss"
    if args.metric_for_best_model is not None and args.greater_is_better is None:
        args.greater_is_better = not args.metric_for_best_model.endswith("loss")


def watched_value(args: RunArguments, metrics: dict[str, float]) -> float:
    name = "eval_" + (args.metric_for_best_model or "loss").removeprefix("eval_")
    if name not in metrics:
        raise InputError(f"metric_for_best_model: evaluation gives no {name!r}, only {', '.join(metrics)}.")
    return metrics[name]


def note_if_best(args: RunArguments, state: TrainerState, value: float) -> bool:
    sign = 1 if args.greater_is_better else -1
    if math.isnan(value) or (state.best_metric is not None and sign * value <= sign * state.best_metric):
        return False
    state.best_metric, state.best_global_step = value, state.global_step
    return True
