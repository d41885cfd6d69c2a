"""Measures Arrow's values, and turns them into the rows that JSON would have given."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from easydel.trainers.data.sources.columns import LABEL, column_name, without_nulls
from easydel.trainers.data.sources.json_values import Number, Parser, spelt_cell

BATCH_ROWS, PIECE_BYTES = 256, 32 * 2**20
_LISTS = pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray, pa.ListViewArray, pa.LargeListViewArray


def size_of(array: Any, times: Any = None) -> int:
    """About the bytes of its values once each is a copy of its own; `times` says how often each is used.

    A dictionary or a view holds a value once for many rows, and nulls take no room, so `nbytes` doesn't tell.
    """
    if isinstance(array, pa.RecordBatch):
        return 64 * len(array) + sum(map(size_of, array.columns))
    count, kind = len(array) if times is None else int(times.sum()), array.type
    if isinstance(array, pa.ExtensionArray):
        return size_of(array.storage, times)
    if isinstance(array, pa.StructArray):
        return 64 * count + sum(size_of(array.field(index), times) for index in range(kind.num_fields))
    if isinstance(array, pa.DictionaryArray):
        weights = None if times is None else times[array.is_valid().to_numpy(zero_copy_only=False)]
        uses = np.bincount(array.indices.drop_null().to_numpy().astype(np.int64), weights, len(array.dictionary))
        return 8 * count + size_of(array.dictionary, uses)
    if isinstance(array, pa.RunEndEncodedArray):
        ends = np.clip(array.run_ends.to_numpy().astype(np.int64) - array.offset, 0, len(array))
        return size_of(array.values, np.diff(ends if times is None else np.r_[0, times.cumsum()][ends], prepend=0))
    if isinstance(array, pa.MapArray):
        array = array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
    if isinstance(array, _LISTS):
        inner = None if times is None else np.repeat(times, pc.list_value_length(array).fill_null(0).to_numpy())
        return 8 * count + size_of(array.flatten(), inner)
    if kind in (pa.string_view(), pa.binary_view()) and len(array):  # Each view starts with its length.
        lengths = np.frombuffer(array.buffers()[1], np.int32)[4 * array.offset :: 4][: len(array)]
    elif kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        lengths = pc.binary_length(array).fill_null(0).to_numpy()
    else:
        return count * (kind.byte_width if pa.types.is_fixed_size_binary(kind) else 8)
    return 8 * count + int(lengths.sum(dtype=np.int64) if times is None else lengths @ times)


def pieces(batch: pa.RecordBatch) -> Iterator[tuple[pa.RecordBatch, int]]:
    """The batch in slices that are small or of one row, each with its size."""
    if (size := size_of(batch)) <= PIECE_BYTES or len(batch) == 1:
        yield batch, size
    else:
        yield from pieces(batch.slice(0, len(batch) // 2))
        yield from pieces(batch.slice(len(batch) // 2))


def holds_json(kind: pa.DataType) -> bool:
    """Whether JSON would hold some part of such a value as an object, where Arrow gives text or pairs."""
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return isinstance(kind, pa.JsonType | pa.MapType) or any(map(holds_json, inner))


def _decoded(value: Any, kind: pa.DataType, parser: Parser) -> Any:
    """`without_nulls`, but a null that was written inside JSON stays."""
    if value is None or not holds_json(kind):
        return without_nulls(value)
    if isinstance(kind, pa.JsonType):
        if isinstance(row := parser.row(value), ValueError):
            raise row
        return row
    if isinstance(kind, pa.MapType):
        return {key: _decoded(item, kind.item_type, parser) for key, item in value}
    if isinstance(kind, pa.StructType):
        return {key: _decoded(item, kind[key].type, parser) for key, item in value.items() if item is not None}
    return [_decoded(item, kind.value_type, parser) for item in value]


def arrow_rows(batch: pa.RecordBatch | pa.Table, rules: int) -> Iterator[dict[str, Any] | ValueError]:
    fields = batch.schema if rules > 1 else ()
    encoded = {field.name: field.type for field in fields if holds_json(field.type)}
    short = [field.name for field in fields if field.type == pa.float32() and column_name(field.name) not in LABEL]
    parser = Parser(rules)
    for values in batch.to_pylist():
        row = {name: None if name in encoded else without_nulls(value) for name, value in values.items()}
        # As a float64, the float32 nearest to 3.1 is spelt 3.0999999046325684.
        row |= {name: Number(np.float32(row[name]), row[name]) for name in short if row[name] is not None}
        try:
            for name, kind in encoded.items():
                row[name] = spelt_cell(name, _decoded(values[name], kind, parser))
        except ValueError as error:
            yield ValueError(f"{name!r}: {error}")
        else:
            yield row


def class_names(features: dict[str, Any], rules: int) -> tuple[str, ...]:
    """The classes of a data set's label column. Each feature is `datasets`' own, or a file's description of one."""

    def part(feature: Any, key: str) -> Any:
        return feature.get(key) if isinstance(feature, dict) else getattr(feature, key, None)

    named = {}
    for column, feature in features.items():
        listed = rules > 2 and column_name(column) in LABEL and part(feature, "feature")  # several classes a row
        if isinstance(names := part(listed or feature, "names"), list) and names and isinstance(names[0], str):
            named["label" if listed else column_name(column)] = names
    return tuple(named.get("label") or (next(iter(named.values())) if len(named) == 1 else ()))
