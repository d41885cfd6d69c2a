"""Compares a row with what was made of it."""

from easydel.trainers.data.batching.remarks import Remark
from easydel.trainers.data.chat.conversations import chat_of
from easydel.trainers.data.kinds.base import Draft, Kind
from easydel.trainers.data.kinds.usage import check_choice, check_prompt, content_key, needed, repeats, texts_of, unused
from easydel.trainers.data.sources.columns import LABEL, MASK, PROMPT, TEXT, Columns, column_name, find
from easydel.trainers.data.sources.readers import Row
from easydel.trainers.data.sources.source import Source

# Rows that differ only in their labels are copies, and ids are known by their array.
_NO_WORDS = frozenset((*LABEL, *MASK, "input_ids", "attention_mask"))


def review(kind: Kind, source: Source, row: Row, columns: Columns, draft: Draft) -> tuple[int, list[Remark]]:
    """The row's key, which no tokenizer, template, limit or unused column changes, and what to tell the user of it."""
    used = draft.used
    if used is None:
        used = needed(lambda rest: chat_of(rest) or find(rest, TEXT), columns)
    if kind.limits.rules > 1:
        check_prompt(columns, used)
        if source.content_field:
            check_choice(row.values, source.content_field)
    cells = {name: texts_of(value, name) for name, value in columns.items() if name in used and name not in _NO_WORDS}
    remarks = []
    if not source.content_field and not kind.keeps_columns:
        read = {*used, *filter(None, [find(columns, kind.media_columns)])}
        for spelt in unused(row.values, columns, read, source.renames):
            if (name := column_name(spelt)) in read or not repeats(name, columns, cells.values()):
                remarks.append(Remark("unused", spelt))
    if "input" in columns and (prompt := find(columns, PROMPT)) in used:
        remarks.append(Remark("prompt", str(prompt)))

    searched = draft.searched
    if searched is None:
        # A text's own BOS and end token only take the places of those that it would be given.
        searched = [
            kind.markup.without_affixes(text) if name not in PROMPT and text is columns[name] else text
            for name, texts in cells.items()
            for text in texts
        ]
    if token := kind.markup.control_token(searched):
        remarks.append(Remark("control", token))
    return content_key(cells.values(), draft.example.first.tobytes(), *draft.example.media), remarks
