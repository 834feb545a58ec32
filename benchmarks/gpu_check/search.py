"""Looking for the peer's fastest settings, one change at a time. None of them changes the step."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Trial:
    library: str
    micro_batch: int
    cudnn: bool = False
    """Whether SDPA may use cuDNN, which plans anew for each shape. TRL then pads to multiples of 128."""
    padding_free: bool = False
    checkpointing: bool = False

    def __str__(self):
        options = [name for name in ("cudnn", "padding_free", "checkpointing") if getattr(self, name)]
        return ", ".join([f"{self.library}, micro-batch {self.micro_batch}", *options])


def first_trial(library, shape):
    """Rows of one length need no padding and one plan, which is where cuDNN is at its best."""
    if library == "plain" and not shape.suits_the_plain_loop:
        return None
    return Trial(library, shape.peers_micro_batch, cudnn=len(set(shape.prompt)) == 1)


def fastest(tried):
    """Of trials with their findings, the fastest that ran, or None."""
    speeds = {trial: found["tokens_per_second"] for trial, found in tried.items() if "tokens_per_second" in found}
    return max(speeds, key=speeds.get, default=None)


def next_trial(tried, shape):
    """The most promising untried neighbour of the fastest so far, or None."""
    best = fastest(tried)
    candidates = _neighbours(best, shape) if best else _remedies(*list(tried.items())[-1], shape)
    return next((it for it in candidates if it not in tried and 1 <= it.micro_batch <= shape.step_size), None)


def _neighbours(best, shape):
    yield replace(best, cudnn=not best.cudnn)
    yield replace(best, micro_batch=best.micro_batch * 2)
    yield replace(best, micro_batch=best.micro_batch // 2)
    if best.library == "trl" and shape.method == "SFT" and best.micro_batch > 1 and not best.padding_free:
        yield replace(best, padding_free=True, cudnn=False)


def _remedies(failed, found, shape):
    if is_out_of_memory(found):
        yield replace(failed, micro_batch=failed.micro_batch // 2)
        yield replace(failed, checkpointing=True)
    elif shape.suits_the_plain_loop:
        yield replace(failed, library="plain")


def is_out_of_memory(found):
    return any(sign in found.get("error", "") for sign in ("out of memory", "ALLOC_FAILED"))
