"""Reads a table's rows, each part in the format that its columns show."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import NamedTuple

from truestep.config.roles import ALIASES, normal
from truestep.data.formats.added_tokens import EDITED, MARK, Edited, as_passed, as_tokens
from truestep.data.formats.catalog import Format, pair_formats, sft_formats
from truestep.data.formats.column_map import ColumnMap
from truestep.data.formats.content import Content, turns_of
from truestep.data.formats.fields import LeftOut
from truestep.data.formats.labels import LABEL, Labelled
from truestep.data.formats.other_columns import OtherColumns
from truestep.data.formats.recognition import Recognition
from truestep.data.formats.trees import REMARK
from truestep.data.formats.turn_flags import weigh_turn
from truestep.data.reading.tables import Part, Record, Table
from truestep.data.rows import MAX_BYTES_HELD, RowError, bytes_held
from truestep.errors import InputError

ROWS_EXAMINED = 1000

_CHARACTERS_EXAMINED = 4_000_000

OnFormat = Callable[[str, OtherColumns], None]


class Read(NamedTuple):
    """A row with its content, or with why it has none. Rows that were made of one, as of a pair, share a number."""

    number: int
    record: Record
    content: Content | None
    problem: str | None
    is_left_out: bool = False
    """Whether the row is sound, and `problem` is the reason not to train it."""
    weight: float = 1.0
    remarks: Sequence[str] = ()


@dataclass(frozen=True)
class Recogniser:
    formats: Sequence[Format]
    chosen: Mapping[str, str]
    """The column that `--columns` names for each role."""
    weight_column: str | None = None
    obeys_flags: bool = True
    """False where the user's own code may read a flag or a weight. Then only those in `chosen` are obeyed."""
    own_reader: Callable[[Record], Content] | None = None
    """Stands in for the formats."""

    def rows(self, table: Table, on_format: OnFormat = lambda *_: None) -> Iterator[Read]:
        """Yield each row with its content. Calls `on_format` with each part's format and its other columns."""
        numbers = count(1)
        for part in table.parts:
            records = part.records()
            head = head_of(records)
            has_only_tokens = self._has_only_tokens(part, head)
            restored = as_tokens if has_only_tokens else as_passed
            head, records = list(map(restored, head)), map(restored, records)
            numbered: Iterable[tuple[Record, int]] = zip(chain(head, records), numbers, strict=False)
            if not (readable := [record for record in head if not record.problem]):
                unknown = "the rows before it cannot be read, so it has no format"
                yield from (Read(number, record, None, record.problem or unknown) for record, number in numbered)
                continue
            recognition = Recognition(part, readable, self.chosen)
            column_map = None if self.own_reader and not has_only_tokens else recognition.column_map(self.formats)
            first_rows = [record.fields for record in readable]
            others = OtherColumns(first_rows, column_map, self.chosen, self.weight_column, self.obeys_flags)
            on_format(column_map.name if column_map else "formatting_func", others)
            if column_map and (regroup := column_map.format.regroup):
                if table.is_stream:
                    raise InputError(
                        f"{part.name} is a message tree, whose dialogues cannot be built from a stream. "
                        "Load it whole, without streaming."
                    )
                numbered = regroup(numbered, column_map.by_role)
            for record, number in numbered:
                yield from self._read(number, record, column_map, others)

    def _has_only_tokens(self, part: Part, head: list[Record]) -> bool:
        """Tell whether rows are tokenised, and have lost the columns that their tokens were made of."""
        names = (MARK, "input_ids") if self.own_reader else (MARK,)
        if not (passed := [as_passed(it) for it in head if any(name in it.fields for name in names)]):
            return False
        if not self.own_reader:
            return not Recognition(part, passed, self.chosen).has_format(self.formats)
        try:
            self.own_reader(passed[0])
        except (InputError, RowError) as error:
            return isinstance(error.__context__, KeyError)
        return False

    def _format_of_edited(self, fields: Edited) -> Format | None:
        """Find the format of a row's edited tokens, unless they are another method's."""
        of_tokens = (it for it in self.formats if it.roles[0] in ("input_ids", "prompt_ids"))
        return next((it for it in of_tokens if it.roles[0] in fields.tokens), None)

    def _read(self, number: int, record: Record, column_map: ColumnMap | None, others: OtherColumns) -> list[Read]:
        if record.problem:
            return [Read(number, record, None, record.problem)]
        remarks: list[str] = []
        try:
            if column_map and column_map.format.regroup:  # its flags have gone to its turns
                weight, remarks = 1.0, [record.fields[REMARK]] if REMARK in record.fields else []
            else:
                weight = others.weigh(record.fields, remarks.append)
            if isinstance(record.fields, Edited) and (of_tokens := self._format_of_edited(record.fields)):
                content, remarks = of_tokens.read(record.fields.tokens), [*remarks, EDITED]
            elif column_map:
                content = column_map.read(record.fields)
            else:
                assert self.own_reader
                content = self.own_reader(record)
            is_labelled = bool(column_map and column_map.format.is_labelled)
            answers = column_map.labelled(record.fields, content) if column_map and is_labelled else []
        except RowError as problem:
            return [Read(number, record, None, str(problem), isinstance(problem, LeftOut))]
        for turn in turns_of(content):
            if len(turn) > 2 and column_map and not column_map.format.is_prompt:
                remarks += weigh_turn(turn, self.chosen, obeys_verdicts=not (column_map.format.is_pair or is_labelled))
        whole = Read(number, record, content, None, False, weight, remarks)
        return [_of_one_answer(whole, it) for it in answers] or [whole]


def _of_one_answer(whole: Read, answer: Labelled) -> Read:
    """Make the row of one answer, with its label as a number under the usual name."""
    record = whole.record
    origin = f"{record.origin}, {answer.place}" if answer.place else record.origin
    record = record._replace(origin=origin, fields={**record.fields, LABEL: int(answer.is_good)})
    return whole._replace(record=record, content=answer.content)


def head_of(records: Iterator[Record]) -> list[Record]:
    """Take the first rows, from which the format is recognised. It takes fewer if they are large."""
    head, size, held = [], 0, 0
    for record in islice(records, ROWS_EXAMINED):
        head.append(record)
        size += sum(len(value) for value in record.fields.values() if isinstance(value, str))
        held += bytes_held(record.fields)
        if size > _CHARACTERS_EXAMINED or held > MAX_BYTES_HELD:
            break
    return head


def holds_pairs(table: Table, chosen: Mapping[str, str]) -> bool:
    """Tell whether rows are meant for DPO: they have the shape of a pair, or half of one and no other shape."""
    for roles, are_pairs in ((("chosen", "rejected", "winner", "answer_a"), True), (("completion", "text"), False)):
        if chosen.keys() & roles:
            return are_pairs
    head = [record for record in head_of(table.parts[0].records()) if not record.problem]
    recognition = Recognition(table.parts[0], head, chosen)
    sides = {*ALIASES["chosen"], *ALIASES["rejected"], *ALIASES["answer_b"], "chosen_ids", "rejected_ids"}
    has_a_side = any(normal(name) in sides for record in head for name in record.fields)
    return recognition.has_format(pair_formats()) or (has_a_side and not recognition.has_format(sft_formats()))
