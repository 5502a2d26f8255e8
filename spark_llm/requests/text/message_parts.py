"""Where some rows have a text and others a list of parts, spark.read.json turns each list into its JSON."""

from __future__ import annotations

import json
from typing import Any, Union

import msgspec


class _Exact(msgspec.Struct, forbid_unknown_fields=True):
    pass


class _Part(_Exact, tag_field="type"):
    pass


class _Url(_Exact):
    url: str
    detail: str | None = None


class _Audio(_Exact):
    data: str
    format: str


class _File(_Exact):
    file_id: str | None = None
    file_data: str | None = None
    filename: str | None = None

    def __post_init__(self) -> None:
        if not (self.file_id or self.file_data):
            raise ValueError("it names no file")


_FIELDS: dict[str, list[Any]] = {
    "text": [("text", str), ("cache_control", Any, None)],
    "input_text": [("text", str)],
    "image_url": [("image_url", _Url | str)],
    "input_image": [("image_url", str), ("detail", str, "")],
    "audio_url": [("audio_url", _Url | str)],
    "video_url": [("video_url", _Url | str)],
    "input_audio": [("input_audio", _Audio)],
    "file": [("file", _File)],
}
_PARTS = tuple(msgspec.defstruct(kind, fields, bases=(_Part,), tag=kind) for kind, fields in _FIELDS.items())
_decode = msgspec.json.Decoder(list[Union[_PARTS]]).decode  # type: ignore[valid-type]  # noqa: UP007


def restored_parts(content: Any) -> Any:
    """Returns the list of parts, if the content is exactly the JSON of one. Anything else is somebody's text."""
    if not (isinstance(content, str) and content.startswith("[") and '"type"' in content):
        return content
    try:
        _decode(content)
    except (msgspec.MsgspecError, UnicodeError):
        return content
    return json.loads(content)
