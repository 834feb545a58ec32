"""Picks the format of a file or a dataset from its first rows, or says why it has none."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence

from truestep.config.roles import ABOUT_TRAINING, ALIASES, columns_flag, ignored_columns, normal
from truestep.data.formats.catalog import Format, labelled_formats, pair_formats, sft_formats
from truestep.data.formats.column_map import ColumnMap, ambiguity, columns_by_role
from truestep.data.formats.fields import is_empty
from truestep.data.formats.labels import LABEL, class_names, labels_among, scale_of
from truestep.data.formats.rankings import unread_order
from truestep.data.formats.text_columns import holds_prose, is_surely_reasoning
from truestep.data.reading.tables import Part, Record
from truestep.errors import InputError, first_few, suggestion

OF_PROMPTS_ALONE = "`truestep grpo` trains on prompts alone, with a reward function."


class Recognition:
    """The first readable rows of a part, seen through what `--columns` has `chosen`."""

    def __init__(self, part: Part, head: list[Record], chosen: Mapping[str, str]) -> None:
        self._part, self._head, self._chosen = part, head, chosen
        self._named = {role: column for role, column in chosen.items() if role not in ABOUT_TRAINING}
        self._all_columns = list(dict.fromkeys(name for record in head for name in record.fields))
        flags = [chosen[role] for role in ("train", "weight") if role in chosen]
        self._hidden = {*map(normal, (*flags, *ignored_columns(chosen))), *self._unclear_reasoning()}
        self._columns = [name for name in self._all_columns if normal(name) not in self._hidden]
        if head:
            self._check_columns()

    def column_map(self, formats: Sequence[Format]) -> ColumnMap:
        """Pick one format for the whole part, so that a row which lacks a field is reported, not read as another."""
        self._check_roles(formats)
        for candidate, found in self._matches(formats):
            if rivals := {role: names for role, names in found.items() if len(names) > 1}:
                raise InputError(f"{self._part.name}: {ambiguity(rivals, self._chosen)}.")
            if "completion" not in self._named and _is_an_option(found.get("completion", ()), self._columns):
                raise InputError(
                    f"{self._part.name}: {found['completion'][0]!r} looks like the first of several options, not the "
                    f"answer. Name the answer's column with {columns_flag(self._chosen, completion='NAME')}."
                )
            if candidate.regroup and self._chosen.keys() & {"train", "weight"}:
                raise InputError(
                    f"{self._part.name} is a message tree, whose rows --columns cannot pick or weight. "
                    "Give the answers a field 'weight'."
                )
            column_map = self._map(candidate, found)
            if grades := scale_of(label for it in self._head for label in column_map.labels_in(it.fields)):
                shown = first_few([f"{it:g}" for it in grades], ", ", shown=6)
                holder = repr(found[LABEL][0]) if LABEL in found else "the turns' label"
                raise InputError(
                    f"{self._part.name}: {holder} holds grades ({shown}), but an answer must be either good or bad. "
                    "Give the answers a true or a false as their 'label'."
                )
            if column := unread_order(column_map, [it.fields for it in self._head], self._columns):
                raise InputError(
                    f"{self._part.name}: {column!r} may say which answers are better, but not how. If it has a number "
                    f"for each, use {columns_flag(self._chosen, scores=column)} where the highest is best, or "
                    f"{columns_flag(self._chosen, ranks=column)} where the lowest is. Otherwise put the best answer "
                    f"first, and use {columns_flag(self._chosen, ignore=column)}."
                )
            return column_map
        raise InputError(f"{self._head[0].origin}: {self._why_none_of(formats)}")

    def has_format(self, formats: Sequence[Format]) -> bool:
        return any(self._matches(formats))

    def _check_columns(self) -> None:
        present = set(map(normal, self._all_columns))
        for role, column in self._chosen.items():
            names = {column} if role in ABOUT_TRAINING else {column, column.partition(".")[0]}
            if role != "ignore" and present.isdisjoint(map(normal, names)):  # one file of several may have it
                raise InputError(
                    f"{self._part.name} has no column {column!r} for --columns, only {_listed(self._all_columns)}."
                    f"{suggestion(column, map(str, self._all_columns))}"
                )

    def _check_roles(self, formats: Sequence[Format]) -> None:
        if "completion" in self._named and all(it.is_prompt for it in formats):
            raise InputError(
                f"--columns names {self._named['completion']!r} as the answer, but here the model writes its own. "
                "Reward functions get each column under the name that it has in the data."
            )
        for role in self._named:
            if not any(role in (*it.roles, *it.optional) for it in formats):
                raise InputError(f"--columns names {role!r}, which is in none of the formats here: {_names(formats)}.")
        if not any(map(self._takes_named, formats)):
            roles = " and ".join(map(repr, self._named))
            raise InputError(f"--columns names {roles}, but no format has all of these roles: {_names(formats)}.")

    def _unclear_reasoning(self) -> set[str]:
        """Name the columns that are called reasoning, but may hold something else or are one of several."""
        called = [name for name in self._all_columns if normal(name) in ALIASES["reasoning"]]
        ruled_out = set(map(normal, (*self._chosen.values(), *ignored_columns(self._chosen))))
        values = {name: self._values(name) for name in called if normal(name) not in ruled_out}
        sure = {normal(name) for name, given in values.items() if is_surely_reasoning(name, given, self._all_columns)}
        return {normal(name) for name, given in values.items() if given} - (sure if len(sure) == 1 else set())

    def _values(self, column: str) -> list[object]:
        return [value for record in self._head if not is_empty(value := record.fields.get(column))]

    def _matches(self, formats: Sequence[Format]) -> Iterator[tuple[Format, dict[str, list[str]]]]:
        filled = set(filled_columns(self._head, self._part.has_cells))
        rows = [record.fields for record in self._head]
        for columns in ([name for name in self._columns if name in filled], self._columns):
            has_answers = all(not set(map(normal, columns)).isdisjoint(ALIASES[it]) for it in ("prompt", "completion"))
            for candidate in filter(self._takes_named, formats):
                if candidate.fits_speakers and has_answers:
                    continue  # each row is whole, and no mere message
                found = self._by_role(candidate, columns)
                if all(found[role] for role in candidate.roles) and self._map(candidate, found).fits(rows):
                    yield candidate, found

    def _by_role(self, candidate: Format, columns: list[str]) -> dict[str, list[str]]:
        found = columns_by_role(candidate, columns, self._named)
        if LABEL in found and LABEL not in self._named:
            found[LABEL] = labels_among({it: self._values(it) for it in found[LABEL]})
        return found

    def _map(self, candidate: Format, found: dict[str, list[str]]) -> ColumnMap:
        sources = {role: names[0] for role, names in found.items() if names}
        classes = class_names(self._part.source, sources[LABEL]) if LABEL in sources else ()
        return ColumnMap(candidate, sources, self._chosen, self._hidden, self._part.has_cells, classes)

    def _takes_named(self, candidate: Format) -> bool:
        """Tell whether a format has the named roles. A basic one with names of its own is only for those."""
        for role, column in self._named.items():
            if role not in (*candidate.roles, *candidate.optional):
                return False
            has_own_name = candidate.is_basic and role in candidate.names and role not in ("text", LABEL)
            if has_own_name and normal(column) != normal(candidate.names[role][0]):
                return False
        return True

    def _why_none_of(self, formats: Sequence[Format]) -> str:
        nearest = self._nearest(formats)
        found = self._by_role(nearest, self._columns)
        lacks = [role for role in nearest.roles if not found[role]]
        is_near = 0 < len(lacks) < len(nearest.roles)
        cause = f"field {nearest.names_of(lacks[0])[0]!r} is missing" if is_near else "no known format"
        if is_near and lacks == ["completion"] and not self.has_format(pair_formats()):
            cause += ", so there is no answer to train"
        fields = f"The rows have the fields {_listed(self._all_columns)}, and need one of: {_names(formats)}."
        return " ".join([f"{cause}.", fields, *self._advice(nearest, found, lacks)])

    def _nearest(self, formats: Sequence[Format]) -> Format:
        """Find the format of which the most columns are there, or else the first with a prompt, or a text."""

        def nearness(candidate: Format) -> tuple[int, bool, bool]:
            found = self._by_role(candidate, self._columns)
            present = sum(bool(found.get(role)) for role in {*candidate.roles, "prompt"})
            return present, "prompt" in candidate.roles, not {"text", LABEL}.isdisjoint(candidate.roles)

        usable = list(filter(self._takes_named, formats))
        return max([it for it in usable if it.is_basic] or usable, key=nearness)

    def _advice(self, nearest: Format, found: dict[str, list[str]], lacks: list[str]) -> Iterator[str]:
        if (text_field := nearest.names.get("text", ("text",))[0]) != "text":
            yield f"No column is {text_field!r}: name the one with the text, as in `--dataset_text_field NAME`."
            return
        if not (nearest.is_pair or nearest.is_labelled) and self.has_format(pair_formats()):
            yield "They are pairs of answers, which dpo trains."
            better = [name for name in self._columns if normal(name) in ALIASES["chosen"]]
            if better and lacks == ["completion"]:
                yield f"{columns_flag(self._chosen, completion=better[0])} trains only the chosen answers."
            return
        spare = [name for name in self._columns if not any(name in found[role] for role in nearest.roles)]
        has_objects = any(isinstance(self._head[0].fields.get(name), Mapping) for name in spare)
        if lacks and (len(spare) >= len(lacks) or has_objects):
            yield f"Say which is which, as in {columns_flag(self._chosen, **dict.fromkeys(lacks, 'NAME'))}."
        elif len(self._columns) == len(spare) == 1 and not nearest.is_pair and holds_prose(self._values(spare[0])):
            yield f"{columns_flag(self._chosen, text=spare[0])} trains the column as plain text."
        if lacks == ["completion"] and not nearest.is_labelled:
            yield OF_PROMPTS_ALONE
        if nearest.is_labelled and self.has_format(sft_formats()):
            yield "If every answer is a good one, sft trains them."
        elif nearest.is_pair and self.has_format([it for it in labelled_formats() if not it.is_pair]):
            yield "If each answer is labelled good or bad, kto trains them."
        elif nearest.is_pair and self.has_format(sft_formats()):
            yield "If the rows have only one answer each, sft trains them."
        if self._part.has_cells and len(lacks) == len(nearest.roles):
            yield "If the first row is no header, add one."


def filled_columns(records: list[Record], has_cells: bool) -> list[str]:
    """List the columns that have a value in at least one record."""
    items = (item for record in records for item in record.fields.items())
    return list(dict.fromkeys(name for name, it in items if it is not None and not (has_cells and it == "")))


def _is_an_option(answers: Sequence[str], columns: list[str]) -> bool:
    return "a" in map(normal, answers) and "b" in map(normal, columns)


def _names(formats: Sequence[Format]) -> str:
    return "; ".join(dict.fromkeys(it.name for it in [it for it in formats if it.is_basic] or formats))


def _listed(columns: list[str]) -> str:
    return f"[{first_few([reprlib.repr(name) for name in columns], ', ', shown=12)}]"
