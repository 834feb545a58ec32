"""Dividing the work of tokenising rows, which all ranks have, so that each row is tokenised by one."""

from collections.abc import Sequence
from dataclasses import fields
from typing import NamedTuple

from truestep.data.encoding.encoder import Encoder
from truestep.data.encoding.tokenizer_calls import Batcher, Plan
from truestep.data.examples import TokenSequence
from truestep.data.formats.content import Content
from truestep.data.rows import RowError
from truestep.distributed.base import Processes
from truestep.errors import InputError

_CHARACTERS_HELD = 1_000_000


class _Encoded(NamedTuple):
    """All that encoding a row gives."""

    remarks: set[str]
    style: str
    are_plain: bool
    sequences: list[TokenSequence]


class SharedEncoder(Encoder):
    """An encoder whose plans are carried out already, so that every rank can cut and count every row cheaply."""

    def __init__(self, like: Encoder, batcher: Batcher, processes: Processes) -> None:
        super().__init__(**{it.name: getattr(like, it.name) for it in fields(like) if it.init})
        self._worker, self._batcher, self._processes = like, batcher, processes
        self._results: dict[int, _Encoded | Exception] = {}

    def encode(self, contents: Sequence[Content]) -> None:
        """Tokenise this rank's share of the rows to be planned next, and fetch the others'. All ranks call it."""
        rank, size = self._processes.rank, self._processes.size
        shares = self._processes.gather("the tokens of a stream", self._encoded(contents[rank::size]))
        self._results = {id(content): shares[place % size][place // size] for place, content in enumerate(contents)}

    def plan(self, content: Content) -> Plan:
        if (result := self._results.get(id(content))) is None:
            return super().plan(content)
        if isinstance(result, Exception):
            raise result
        self.remarks.clear()
        self.remarks.update(result.remarks)
        self.style = result.style
        return Plan([], result.are_plain, lambda _: result.sequences)

    def _encoded(self, contents: Sequence[Content]) -> list[_Encoded | Exception]:
        """Encode rows. A row's error is kept, to be raised on all ranks when they come to that row."""
        results: list[_Encoded | Exception] = []
        waiting, size = list[tuple[Plan, _Encoded]](), 0
        for content in contents:
            try:
                plan = self._worker.plan(content)
            except (RowError, InputError) as error:
                results.append(error)
                continue
            results.append(encoded := _Encoded(set(self._worker.remarks), self._worker.style, plan.are_plain, []))
            waiting.append((plan, encoded))
            if (size := size + sum(map(len, plan.texts))) >= _CHARACTERS_HELD:
                self._carry_out(waiting)
                waiting, size = [], 0
        self._carry_out(waiting)
        return results

    def _carry_out(self, waiting: list[tuple[Plan, _Encoded]]) -> None:
        for (_, encoded), sequences in zip(waiting, self._batcher.carry_out([it for it, _ in waiting]), strict=True):
            encoded.sequences.extend(sequences)
