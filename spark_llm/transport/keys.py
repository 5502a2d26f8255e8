"""An API key that expires: the user's function is asked for it again from time to time, and after a refusal."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from spark_llm.errors import ConfigError
from spark_llm.transport.messages import Address, without_key

_FRESH_SECONDS = 60.0


def checked_key(key: object) -> str:
    if not isinstance(key, str):
        raise ConfigError(f"api_key must be a string, or a function that returns one, and gave a {type(key).__name__}.")
    if not (key.strip().isascii() and key.strip().isprintable()):
        raise ConfigError("api_key has a character that cannot go into an HTTP header.")
    return key.strip()


class KeySource:
    """Only the function is pickled, so no key travels with a task."""

    def __init__(self, fetch: Callable[[], str]) -> None:
        self.recent: deque[str] = deque(maxlen=4)
        self._fetch = fetch
        self._lock = threading.Lock()
        self._fetched_at = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return KeySource, (self._fetch,)

    @property
    def fresh(self) -> str | None:
        """The latest key, or None if it is time to fetch one."""
        if self.recent and time.monotonic() - self._fetched_at < _FRESH_SECONDS:
            return self.recent[-1]
        return None

    def get(self, refused_at: float | None = None) -> str:
        """Returns a key, and may block to get one.

        `refused_at` is when a refused request was sent: a key from before then is not reused.
        """
        with self._lock:
            key = self.fresh
            if key is not None and self._fetched_at > (refused_at or 0):
                return key
            try:
                given = self._fetch()
            except Exception as error:
                if not self.recent or refused_at:
                    # Its own words may hold a secret.
                    raise ConfigError(
                        f"The function given as api_key raised {type(error).__name__}. It runs on the driver and on "
                        "every executor, so it can use neither Spark nor dbutils, and needs its credentials there."
                    ) from None
                given = self.recent[-1]  # it may still be good
            key = checked_key(given)
            if not self.recent or key != self.recent[-1]:
                self.recent.append(key)
            self._fetched_at = time.monotonic()
            return key


@dataclass(frozen=True, kw_only=True)
class AddressWithKeySource(Address):
    source: KeySource = field(repr=False, compare=False)

    def key(self) -> str:
        return self.source.get()

    def without_key(self, body: bytes) -> bytes:
        for key in tuple(self.source.recent):  # a copy, since another thread may add a key
            if key:
                body = without_key(body, key)
        return body
