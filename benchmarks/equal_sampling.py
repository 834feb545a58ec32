"""What makes a timed run of GRPO the same work in both libraries, although their samples differ."""

import pkgutil
from contextlib import contextmanager
from unittest.mock import patch

from runs import now
from workloads import GROUP_SIZE

_SAMPLERS = {"truestep": "truestep.rollout.sampler:PolicySampler.sample", "trl": "trl:GRPOTrainer._generate"}


def sampling_settings(length):
    """No completion may stop early: truestep would drop its row from the batch, and TRL would not."""
    settings = {"num_generations": GROUP_SIZE, "max_completion_length": length, "shuffle_dataset": False}
    return settings | {"generation_kwargs": {"min_new_tokens": length}}


class Sampling:
    """Rewards the completions, and records the tokens and the time of each step's sampling."""

    def __init__(self, library_name, length, device):
        self.tokens, self.seconds = [], []
        self._library_name, self._length, self._device = library_name, length, device

    def reward(self, completion_ids, **_):
        """A completion's place in its group. No advantage is then 0, so truestep can skip no completion."""
        if (lengths := set(map(len, completion_ids))) != {self._length}:
            raise RuntimeError(f"Each completion was to have {self._length} tokens, but they have {sorted(lengths)}.")
        self.tokens.append(sum(map(len, completion_ids)))
        return [float(place % GROUP_SIZE) for place in range(len(completion_ids))]

    @contextmanager
    def timed(self):
        owner, _, name = _SAMPLERS[self._library_name].rpartition(".")
        owner = pkgutil.resolve_name(owner)
        sample = getattr(owner, name)

        def timed(*arguments, **keywords):
            started = now(self._device)
            completions = sample(*arguments, **keywords)
            self.seconds.append(now(self._device) - started)
            return completions

        with patch.object(owner, name, timed):
            yield
        if len(self.seconds) != len(self.tokens):
            raise RuntimeError(f"{self._library_name} did not sample once a step where that is timed.")
