"""Timestamps on their way through pandas, for a function in SQL. pandas may hold only the years 1678 to 2261."""

from __future__ import annotations

import re
import zoneinfo
from collections.abc import Callable
from datetime import datetime, timedelta, timezone, tzinfo
from typing import Any

import pandas as pd
import pyarrow as pa

from spark_llm.errors import ConfigError, RowError

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
# The calendar repeats after this time.
_MICROSECONDS_IN_400_YEARS = 146_097 * 86_400 * 10**6
_YEARS_OF_PANDAS = range(1678, 2262) if pd.__version__.startswith("1.") else range(1, 10_000)


def as_text(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Returns the arguments with each timestamp as the text that a prompt shows."""
    columns = []
    for column in batch.columns:
        text_type = _retyped(column.type, pa.string())
        if text_type != column.type:
            numbers = column.cast(_retyped(column.type, pa.int64())).to_pylist()
            column = pa.array(list(map(_writer(column.type), numbers)), text_type)
        columns.append(column)
    return pa.RecordBatch.from_arrays(columns, batch.schema.names)


def for_pandas(zone: str, moment: datetime, kind: str) -> datetime:
    """Returns an answer's timestamp in UTC, or raises RowError. One without an offset is in the session's zone."""
    try:
        if kind == "timestamp":
            moment = moment.replace(tzinfo=moment.tzinfo or _zone(zone)).astimezone(timezone.utc)
        if moment.year in _YEARS_OF_PANDAS:
            return moment
    except OverflowError:
        pass
    raise RowError(
        "invalid_output",
        f"In SQL, pandas cannot return a timestamp of the year {moment.year}. Call the function from Python.",
    )


def _retyped(kind: pa.DataType, new: pa.DataType) -> pa.DataType:
    """Returns the type with `new` in place of each timestamp."""
    if pa.types.is_struct(kind):
        return pa.struct([one.with_type(_retyped(one.type, new)) for one in kind])
    if pa.types.is_map(kind):
        return pa.map_(*(one.with_type(_retyped(one.type, new)) for one in (kind.key_field, kind.item_field)))
    if pa.types.is_list(kind):
        return pa.list_(kind.value_field.with_type(_retyped(kind.value_type, new)))
    return new if pa.types.is_timestamp(kind) else kind


def _writer(kind: pa.DataType) -> Callable[[Any], Any]:
    """Returns a function from a value with microseconds in place of its timestamps, to one with texts."""
    if pa.types.is_struct(kind):
        fields = {one.name: _writer(one.type) for one in kind}
        return lambda value: value and {name: fields[name](item) for name, item in value.items()}
    if pa.types.is_map(kind):
        of_key, of_item = _writer(kind.key_type), _writer(kind.item_type)
        return lambda value: value and [(of_key(key), of_item(item)) for key, item in value]
    if pa.types.is_list(kind):
        of_element = _writer(kind.value_type)
        return lambda value: value and list(map(of_element, value))
    if pa.types.is_timestamp(kind):
        zone = _zone(kind.tz or "UTC")
        return lambda value: None if value is None else _text(value, zone)
    return lambda value: value


def _text(microseconds: int, zone: tzinfo) -> str:
    # Python's years run from 1 to 9999, and a moment in those can lie outside them in UTC.
    cycles = microseconds // _MICROSECONDS_IN_400_YEARS
    shift = cycles - max(-4, min(cycles, 4))
    moment = (_EPOCH + timedelta(microseconds=microseconds - shift * _MICROSECONDS_IN_400_YEARS)).astimezone(zone)
    return f"{moment.year + 400 * shift:04}-{moment:%m-%d %H:%M:%S.%f}".rstrip("0").removesuffix(".")


def _zone(name: str) -> tzinfo:
    """Returns the time zone of this name. Spark takes a region, or an offset such as +02:00 or GMT+8."""
    if offset := re.fullmatch(r"(?:UTC?|GMT)?([-+])(\d\d?):?(\d\d)?:?(\d\d)?", name):
        span = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0), seconds=int(offset[4] or 0))
        return timezone(span if offset[1] == "+" else -span)
    try:
        return timezone.utc if name in ("UTC", "Z", "Etc/UTC") else zoneinfo.ZoneInfo(name)
    except zoneinfo.ZoneInfoNotFoundError:
        raise ConfigError(
            f"Python does not know the time zone {name!r}. Set spark.sql.session.timeZone to a region, such as "
            "America/New_York, and install tzdata on the executors."
        ) from None
