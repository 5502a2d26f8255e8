"""One attempt at one request, over aiohttp."""

from __future__ import annotations

import asyncio
import errno
import io
import math
import time
import urllib.request
from email.utils import parsedate_to_datetime
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp
from yarl import URL

from spark_llm.errors import ConfigError
from spark_llm.transport.clocks import RequestClocks
from spark_llm.transport.keys import AddressWithKeySource
from spark_llm.transport.messages import Address, Failure, Reply, Request, without_key
from spark_llm.transport.routes import as_received

# vLLM closes a connection after five idle seconds; one that we drop first is never reset under a request.
_KEEP_ALIVE = 3.0
_LONGEST_RETRY_AFTER = 300.0
_MOST_RENEWALS = 3


class Attempt(NamedTuple):
    status: int | Failure
    body: bytes
    retry_after: float = 0.0


class Connection:
    """A pool of connections to one server."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.clocks = RequestClocks()
        self.oldest_answered = math.inf
        """When the oldest request was sent that has been answered since its owner last reset this."""
        connector = (
            aiohttp.UnixConnector(address.socket, limit=0, keepalive_timeout=_KEEP_ALIVE)
            if address.socket
            else aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE)
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            headers={**address.headers_with(address.api_key), "Accept-Encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=None if address.socket else 30),
        )
        self._proxy = _proxy_for(address)
        self._urls: dict[str, URL] = {}

    async def post(self, request: Request) -> Attempt:
        if not isinstance(self.address, AddressWithKeySource):
            return await self._post(request, None)
        source = self.address.source
        renewals = 0
        key = source.fresh or await asyncio.to_thread(source.get)
        while True:
            sent_at = time.monotonic()
            attempt = await self._post(request, self.address.headers_with(key))
            if attempt.status != 200 and key:  # the source may have forgotten it by now
                attempt = attempt._replace(body=without_key(attempt.body, key))
            if attempt.status not in (401, 403):
                return attempt
            refused_key = key
            key = await asyncio.to_thread(source.get, sent_at)
            renewals += 1
            if key == refused_key or renewals > _MOST_RENEWALS:
                return attempt

    async def _post(self, request: Request, headers: dict[str, str] | None) -> Attempt:
        if request.path not in self._urls:
            self._urls[request.path] = URL(self.address.url_for(request.path))
        url = self._urls[request.path]
        try:
            with self.clocks.start(request.timeout) as clock:
                async with self._session.post(
                    url, data=_payload(request.body), headers=headers, proxy=self._proxy, allow_redirects=False
                ) as response:
                    body = await response.read()
            if response.status == 200:
                self.clocks.note_answer(clock.sent_at)
                self.oldest_answered = min(self.oldest_answered, clock.sent_at)
            wait = 0.0 if response.status == 200 else retry_after(response.headers.get("Retry-After"))
            reply = as_received(self.address, request.path, Reply(response.status, body))
            return Attempt(reply.status, reply.body, wait)
        except aiohttp.ClientConnectorCertificateError as error:
            raise ConfigError(f"{error}. Point SSL_CERT_FILE on the executors at its CA's file.") from None
        except aiohttp.ClientConnectorError as error:
            out_of_files = error.errno in (errno.EMFILE, errno.ENFILE)
            return Attempt(Failure.OUT_OF_FILES if out_of_files else Failure.NOT_SENT, str(error).encode())
        except aiohttp.ServerTimeoutError:  # only connecting has a timeout of this kind
            return Attempt(Failure.NOT_SENT, f"No connection to {self.address.url} within 30 s.".encode())
        except asyncio.TimeoutError:
            return Attempt(Failure.TIMED_OUT, f"No reply within {request.timeout:g} s. Raise timeout=.".encode())
        except (aiohttp.ClientError, OSError, RuntimeError) as error:  # the last, if the pool has been closed
            return Attempt(Failure.DISCONNECTED, f"The connection broke ({type(error).__name__}).".encode())

    async def close(self) -> None:
        await self._session.close()


def _payload(body: bytes) -> aiohttp.Payload:
    if len(body) < 1 << 20:
        return aiohttp.BytesPayload(body, content_type="application/json")
    # aiohttp warns of large bodies unless they are streamed.
    return aiohttp.BytesIOPayload(io.BytesIO(body), content_type="application/json")


def _proxy_for(address: Address) -> str | None:
    url = urlsplit(address.url)
    if address.is_local or urllib.request.proxy_bypass(url.netloc):
        return None
    return urllib.request.getproxies().get(url.scheme)


def retry_after(header: str | None) -> float:
    """Returns the seconds to wait, from a number or an HTTP date."""
    if not header:
        return 0.0
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
        except ValueError:
            return 0.0
    return min(seconds, _LONGEST_RETRY_AFTER) if seconds > 0 else 0.0
