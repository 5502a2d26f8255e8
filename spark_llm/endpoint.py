"""Endpoint: the same verbs, against servers that someone else runs."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import asdict
from types import TracebackType
from urllib.parse import parse_qsl, urlsplit

from spark_llm.errors import ConfigError
from spark_llm.serving.connectors import EndpointConnector
from spark_llm.serving.driver.backends import EndpointBackend
from spark_llm.transport.keys import AddressWithKeySource, KeySource, checked_key
from spark_llm.transport.messages import Address
from spark_llm.transport.routes import OPENAI_ROUTES
from spark_llm.verbs import Verbs

_CONCURRENCY_A_URL = 384
_VERSION = re.compile(r"/v\d+((alpha|beta)\d*|(\.\d+)*)(/|$)")
_ROUTE = re.compile(f"({'|'.join(route.removeprefix('/v1') for route in OPENAI_ROUTES)})$")


class Endpoint(Verbs):
    """OpenAI-compatible servers at one URL or several.

    `model` may be left out where they serve one. `max_concurrency` bounds the requests in flight from all tasks
    together; the limit also falls by itself under HTTP 429. `weights` is your own name for what they serve, by which
    a checkpoint tells it from another model of the same name. For a key that expires, pass a function as `api_key`: it
    runs on the driver and on the executors.

        Endpoint("https://host/v1", model="name", api_key=key).generate(df, "Summarise: {review}")
    """

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        model: str | None = None,
        api_key: str | Callable[[], str] | None = None,
        max_concurrency: int | None = None,
        weights: str | None = None,
    ) -> None:
        urls = [url] if isinstance(url, str) else list(url)
        if not urls:
            raise ConfigError("Endpoint needs at least one URL.")
        if max_concurrency is not None and (type(max_concurrency) is not int or max_concurrency < 1):
            raise ConfigError(f"max_concurrency must be a whole number, 1 or more, not {max_concurrency!r}.")
        if weights is not None and not (isinstance(weights, str) and weights):
            raise ConfigError(f"weights must be a name, such as 'support-bot-v2', not {weights!r}.")
        key = checked_key(api_key) if api_key and not callable(api_key) else None
        addresses, named = zip(*(_address(one, key) for one in urls), strict=True)
        if callable(api_key):
            source = KeySource(api_key)
            addresses = tuple(AddressWithKeySource(**asdict(address), source=source) for address in addresses)
        model = model or named[0]
        limit = max_concurrency or _CONCURRENCY_A_URL * len(urls)
        self._backend: EndpointBackend = EndpointBackend(EndpointConnector(addresses, model, limit, weights=weights))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._backend.monitor().log_totals()
        super().__exit__(kind, error, trace)

    def __repr__(self) -> str:
        return f"<Endpoint {', '.join(address.url for address in self._backend.connector.addresses)}>"


def _address(url: object, key: str | None) -> tuple[Address, str | None]:
    """Parses a URL into an Address and the model that it names."""
    try:
        parts = urlsplit(str(url).strip())
        is_web = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_web = False
    query = dict(parse_qsl(parts.query, keep_blank_values=True)) if is_web else {}
    if not is_web or query.keys() - {"api-version"} or parts.fragment or "@" in parts.netloc:
        raise ConfigError("An endpoint's URL looks like http://host:8000 or https://host/v1. A key goes in api_key=.")
    path, routes = _ROUTE.subn("", parts.path.rstrip("/"))
    host, version = f"{parts.scheme}://{parts.netloc}", query.get("api-version")
    if azure := re.search(r"/openai/deployments/([^/]+)$", path):
        if not version:
            raise ConfigError("The URL of an Azure deployment ends in ?api-version=... Copy its whole target URI.")
        return Address(host + path, None, key, False, version), azure[1]
    if databricks := re.fullmatch(r"(.*/serving-endpoints)(?:/([^/]+)(?:/invocations)?)?", path.removesuffix("/v1")):
        return Address(host + databricks[1], None, key, False), databricks[2]
    has_v1 = path.endswith("/v1") or not ((routes and path) or _VERSION.search(path))
    return Address(host + path.removesuffix("/v1"), None, key, has_v1, version), None
