"""Holding a share of a table out for evaluation."""

from truestep.data.examples import shared_length
from truestep.data.order import permutation
from truestep.data.rows import Row, Table
from truestep.errors import InputError


def hold_out(table: Table, fraction: float, seed: int) -> tuple[Table, Table]:
    """A seeded split into train and eval rows. Rows with equal prompts stay on one side."""
    groups: dict[str, list[int]] = {}
    for index, row in enumerate(table.rows):
        groups.setdefault(_prompt_of(row), []).append(index)
    if len(groups) < 2:
        raise InputError(f"eval_fraction cannot split {table.name}: all of its rows have the same prompt.")

    candidates = list(groups.values())
    wanted = max(1, round(fraction * len(table.rows)))
    held: set[int] = set()
    for choice in permutation(len(candidates), seed)[:-1]:
        if len(held) + len(candidates[choice]) <= wanted:
            held.update(candidates[choice])
    smallest = min(candidates, key=len)
    held = held or set(smallest)
    return (
        Table(f"{table.name} (train)", [row for index, row in enumerate(table.rows) if index not in held]),
        Table(f"{table.name} (held out)", [row for index, row in enumerate(table.rows) if index in held]),
    )


def _prompt_of(row: Row) -> str:
    fields = row.fields
    if prompt := [fields[name] for name in ("prompt", "prompt_ids", "instruction") if fields.get(name)]:
        return repr((prompt, fields.get("input") or ""))
    for name in ("messages", "chosen"):
        if isinstance(turns := fields.get(name), list):
            return repr(turns[:-1])
    if isinstance(chosen := fields.get("chosen"), str) and isinstance(rejected := fields.get("rejected"), str):
        shared = chosen[: shared_length(chosen, rejected)]
        return shared.rpartition("\n")[0] or shared  # less any words that the two answers happen to open with
    return repr(fields)
