"""Completions while they are written. Every way of running the model hands its logits to this one class."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.errors import InputError, NonFiniteError
from truestep.models.devices import is_a_gpu, sent_to
from truestep.rollout.records import Completion
from truestep.rollout.sampling.draws import draw
from truestep.rollout.sampling.filters import Penalties, filtered, tempered
from truestep.rollout.sampling.rules import Rules

CHECK_EVERY = 8  # tokens, on a GPU. A check waits for the device, which then waits for the next pass to be launched
_NO_TOKEN_LEFT = 1.0  # in the place of a log-prob
_BROKEN = "\N{REPLACEMENT CHARACTER}"


class Drafts:
    """Draws each row's next token on the device. The host looks only at checks, and drops what came after a stop."""

    def __init__(
        self, rules: Rules, prompts: Sequence[NDArray[np.int32]], seeds: NDArray[np.int64], device: torch.device
    ) -> None:
        self.prompts, self.device, self._rules = prompts, device, rules
        self.lengths = np.array([rules.room_after(len(it)) for it in prompts])
        """The most tokens that each completion may have; once it has stopped, those that it has."""
        self.count, self._checked = 0, 0
        """The tokens drawn for each row so far."""
        self.place = torch.zeros(1, dtype=torch.long, device=device)
        """The same on the device, so that every token takes the same operations."""
        self._has_stopped = np.zeros(len(prompts), dtype=bool)
        self._seeds = sent_to(device, seeds)
        self._rows = torch.arange(len(prompts), device=device)
        self._tokens = torch.zeros(len(prompts), int(self.lengths.max()), dtype=torch.long, device=device)
        self._scores = torch.zeros(*self._tokens.shape, 2, dtype=torch.float32, device=device)
        self._penalties: Penalties | None = None

    def keep(self, rows: NDArray[np.int64]) -> None:
        """Go on with these completions, in this order."""
        self._rows = sent_to(self.device, rows)

    def extend(self, logits: Tensor) -> Tensor:
        """Draw a token for each row that is kept, from its [rows, vocabulary] logits."""
        rules, rows, logits = self._rules, self._rows, logits.float()
        self._penalties = self._penalties or Penalties(rules, self.prompts, logits.shape[1], self.device)
        shifted = tempered(logits, rules.loss_temperature).clamp_(min=-1e30)  # or 0 * -inf would spoil the entropy
        plain = weights = shifted.exp()
        penalised = self._penalties(logits, rows, self._tokens, self.place)
        if penalised is not logits or rules.temperature != rules.loss_temperature:
            weights = tempered(penalised, rules.temperature).exp_()
        if rules.do_sample:
            tokens = draw(filtered(weights, rules), self._seeds[rows], self.place)
        else:
            tokens = weights.argmax(dim=1)

        total, drawn = plain.sum(dim=1), tokens[:, None]
        log_total, is_possible = total.log(), weights.gather(1, drawn)[:, 0] > 0
        log_probs = (shifted.gather(1, drawn)[:, 0] - log_total).where(is_possible, _NO_TOKEN_LEFT)
        entropies = log_total - shifted.mul_(plain).sum(dim=1) / total
        self._tokens[rows, self.place], self._scores[rows, self.place] = tokens, torch.stack([log_probs, entropies], 1)
        self._penalties.note(rows, tokens)
        self.place += 1
        self.count += 1
        return tokens

    @property
    def is_due(self) -> bool:
        """Whether it is time to ask which completions are `unfinished`."""
        return not is_a_gpu(self.device) or self.count % CHECK_EVERY == 0 or self.count >= self.lengths.max()

    def unfinished(self) -> NDArray[np.bool_]:
        """Tell for each completion whether it goes on. It waits for the device."""
        start, self._checked = self._checked, self.count
        tokens = self._tokens[:, : self.count].cpu().numpy()
        is_own = np.arange(start, self.count) < self.lengths[:, None]
        is_stop = np.isin(tokens[:, start:], self._rules.eos_token_id) & is_own
        for row in np.flatnonzero(is_stop.any(axis=1)):
            self.lengths[row], self._has_stopped[row] = start + is_stop[row].argmax() + 1, True
        for row in np.flatnonzero(is_own[:, 0]) if self._rules.stop_strings else ():
            if length := self._length_at_a_stop_string(tokens[row, : self.lengths[row]], start):
                self.lengths[row], self._has_stopped[row] = length, True
        self._check_scores(start)
        return self.lengths > self.count

    def completions(self) -> list[Completion]:
        tokens, scores = (it[:, : self.count].cpu().numpy() for it in (self._tokens, self._scores))
        return [
            Completion(ids[:length].astype(np.int32), its[:length, 0].copy(), its[:length, 1].copy(), not has_stopped)
            for ids, its, length, has_stopped in zip(tokens, scores, self.lengths, self._has_stopped, strict=True)
        ]

    def _length_at_a_stop_string(self, tokens: NDArray[np.int64], checked: int) -> int | None:
        texts, tokenizer = self._rules.stop_strings, self._rules.tokenizer
        assert tokenizer is not None
        # A token has at least a byte. Two more, since a tokenizer may drop the space that opens a text.
        first = max(0, checked - max(len(it.encode()) for it in texts) - 2)

        def written(length: int) -> str:
            for start in range(first, max(-1, first - 4), -1):  # back to where a character opens, at most 3 bytes
                text = tokenizer.decode(tokens[start:length].tolist(), clean_up_tokenization_spaces=False)
                if not text.startswith(_BROKEN):
                    break
            return str(text)

        # Some tokenizers decode none of a run of bytes that ends within a character. Fewer tokens then show more.
        whole = written(len(tokens))
        if not (whole.endswith(_BROKEN) or any(it in whole for it in texts)):
            return None
        so_far = ((length, written(length)) for length in range(checked + 1, len(tokens) + 1))
        return next((length for length, text in so_far if any(it in text for it in texts)), None)

    def _check_scores(self, start: int) -> None:
        is_own = np.arange(start, self.count) < self.lengths[:, None]
        log_probs, entropies = self._scores[:, start : self.count].cpu().numpy().transpose(2, 0, 1)
        for row, place in np.argwhere(is_own & (np.isnan(entropies) | (log_probs == _NO_TOKEN_LEFT))):
            prompt, tokenizer = self.prompts[row][-16:].tolist(), self._rules.tokenizer
            where = f"token {start + place + 1:,} after the prompt that ends in "
            where += repr(tokenizer.decode(prompt) if tokenizer is not None else prompt)
            if np.isnan(entropies[row, place]):
                raise NonFiniteError(
                    f"The model's logits are NaN or infinite for {where}. Its weights may have diverged, as with too "
                    "high a learning_rate, or its activations overflow, as they can in fp16."
                )
            raise InputError(f"The options of sampling rule out the whole vocabulary for {where}.")
