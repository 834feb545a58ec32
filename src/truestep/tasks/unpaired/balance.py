"""Tells the user when good and bad answers are out of balance."""

import logging

from truestep.config.kto import KTOConfig

log = logging.getLogger(__name__)

# The paper's range for the good answers' total weight over the bad ones'.
_LEAST, _MOST = 1, 4 / 3
_SLACK = 0.95  # or else a few rows more of bad answers than of good ones would get a warning


def tell_balance(subject: str, good: int, bad: int, args: KTOConfig) -> None:
    counts = f"{subject}: {good:,} good and {bad:,} bad answers."
    if not (good and bad):
        remedy = "With no bad ones, sft is the usual method" if good else "With no good ones, nothing shows what to say"
        log.warning(f"{counts} KTO learns from both kinds. {remedy}.")
        return
    of_good, of_bad = good * args.desirable_weight, bad * args.undesirable_weight
    if _SLACK * _LEAST * of_bad <= of_good <= _MOST * of_bad:
        log.info(counts)
        return
    remedies = [
        *[f"desirable_weight between {_LEAST * of_bad / good:.3g} and {_MOST * of_bad / good:.3g}"] * bool(of_bad),
        *[f"undesirable_weight between {of_good / _MOST / bad:.3g} and {of_good / _LEAST / bad:.3g}"] * bool(of_good),
    ]
    log.warning(
        f"{counts} With desirable_weight={args.desirable_weight:g} and undesirable_weight={args.undesirable_weight:g} "
        "they are out of balance: the KTO paper has the good ones weigh 1 to 1.33 times as much as the bad ones in "
        f"all. For that, set {', or else '.join(remedies)}."
    )
