"""Tells whether a table's rows are prompts alone, for the commands that take rows with or without answers."""

from collections.abc import Mapping
from itertools import islice

from truestep.data.formats.catalog import sft_formats
from truestep.data.formats.columns import ROWS_EXAMINED, Recogniser, head_of
from truestep.data.formats.content import Dialogue
from truestep.data.formats.prompts import prompt_formats
from truestep.data.formats.recognition import Recognition
from truestep.data.reading.tables import Part, Table
from truestep.errors import InputError


def holds_prompts(table: Table, chosen: Mapping[str, str], *, trains_questions: bool = False) -> bool:
    """Tell whether each part has a format of prompts, and no answer that SFT reads. A stream goes by its first rows.

    With `trains_questions`, a dialogue needs no answer for SFT to train it.
    """
    most = 0 if trains_questions else ROWS_EXAMINED if table.is_stream else None
    try:
        return all(_holds_prompts(part, chosen, most) for part in table.parts)
    except InputError:  # which is raised again when the rows are read
        return False


def _holds_prompts(part: Part, chosen: Mapping[str, str], most: int | None) -> bool:
    recognition = Recognition(part, [it for it in head_of(part.records()) if not it.problem], chosen)
    if not recognition.has_format(prompt_formats()):
        return False
    if not recognition.has_format(sft_formats()):
        return True
    has_any = False
    for read in islice(Recogniser(sft_formats(), chosen, obeys_flags=False).rows(Table(part.name, [part])), most):
        if read.content is not None:
            if not isinstance(read.content, Dialogue) or any(it["role"] == "assistant" for it in read.content.messages):
                return False
            has_any = True
    return has_any
