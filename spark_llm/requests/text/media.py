"""Images in rows. The server fetches any URL that it is given, so only allowed hosts get that far."""

from __future__ import annotations

import base64
import binascii
import re
from collections.abc import Iterator, Sequence
from typing import Any

from spark_llm import limits
from spark_llm.errors import RowError

_SIGNATURES = {
    b"\x89PNG": "png",
    b"\xff\xd8\xff": "jpeg",
    b"GIF8": "gif",
    b"RIFF": "webp",
    b"BM": "bmp",
    b"II*\0": "tiff",
    b"MM\0*": "tiff",
}
# Stricter than URLs are: parsers disagree about user names and backslashes.
_PLAIN_URL = re.compile(r"https?://([a-z0-9.-]+)(?::\d+)?(?:[/?#][^\s\\]*)?", re.I)


def image_parts(values: Sequence[Any], domains: Sequence[str]) -> list[dict[str, Any]]:
    return [{"type": "image_url", "image_url": {"url": _url(image, domains)}} for image in _flat(values)]


def too_large() -> RowError:
    return RowError(
        "too_long",
        f"An image is larger than {limits.IMAGE_BYTES >> 20} MiB, or the row's images are larger than "
        f"{limits.ROW_IMAGE_BYTES >> 20} MiB together. Scale them down.",
    )


def check_part(part: Any, domains: Sequence[str]) -> None:
    """Holds one part of a chat message to the same rule as an image column."""
    if isinstance(part, dict):
        for key, value in part.items():
            if key.endswith("_url") and value is not None:
                _check_url(str(value.get("url") if isinstance(value, dict) else value), domains)


def _flat(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list):
            yield from _flat(value)
        elif value is not None:
            yield value


def _url(image: Any, domains: Sequence[str]) -> str:
    if isinstance(image, bytes):
        image = base64.b64encode(image).decode()
    if not isinstance(image, str):
        raise RowError("bad_input", f"An image must be binary or a URL, not {type(image).__name__}.")
    if len(image.rstrip("=")) * 3 // 4 > limits.IMAGE_BYTES:
        raise too_large()
    if ":" in image[:16]:
        _check_url(image, domains)
        return image
    try:
        head = base64.b64decode(image[:16])
    except (binascii.Error, ValueError):
        head = b""
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature):
            return f"data:image/{kind};base64,{image}"
    raise RowError("bad_input", "The image is not a PNG, JPEG, GIF, WebP, BMP or TIFF file, nor a URL.")


def _check_url(url: str, domains: Sequence[str]) -> None:
    if url.startswith("data:"):
        return
    plain = _PLAIN_URL.fullmatch(url)
    if plain is None:
        raise RowError("bad_input", "A media URL must be a plain http(s) or data: URL.")
    if plain[1].lower() not in [domain.lower() for domain in domains]:
        raise RowError("bad_input", f"The URL was not fetched: add {plain[1]!r} to allowed_media_domains.")
