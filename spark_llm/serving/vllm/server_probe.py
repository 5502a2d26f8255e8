"""Plain, synchronous questions to a server: what it serves, whether it works, what it has done."""

from __future__ import annotations

import dataclasses
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import httpx
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from spark_llm.errors import ConfigError, InferenceError, ServerLostError, out_of_credit
from spark_llm.serving.vllm import chat_frame, markers, versions
from spark_llm.transport.messages import (
    CHAT,
    DETOKENIZE,
    TOKENIZE,
    VARIANT_HEADER,
    Address,
    Reply,
    Request,
    ServerInfo,
)
from spark_llm.transport.routes import INFERENCE_ROUTES, ROUTES, as_received

_FIRST_CONTACT = 15.0
_SWITCHES = {"enable_thinking": False, "thinking": False}
# What a refusal says, for each field that we send unasked.
_REFUSALS = {
    "max_tokens": "max_completion_tokens",
    "temperature": "temperature",
    "chat_template_kwargs": "chat_template",
}


def connect(address: Address, timeout: float = 5.0) -> httpx.Client:
    # A transport of our own switches proxy variables off; plain HTTP needs no certificates loaded.
    local = httpx.HTTPTransport(uds=address.socket, verify=address.url.startswith("https"))

    def to_its_url(request: httpx.Request) -> None:
        request.url = httpx.URL(address.url_for(request.url.path.removeprefix(httpx.URL(address.url).path.rstrip("/"))))

    return httpx.Client(
        event_hooks={"request": [to_its_url]},
        base_url=address.url,
        headers=address.headers,
        timeout=timeout,
        transport=local if address.is_local else None,
    )


def trivial_request(model: str, route: str) -> Request:
    return Request(route, msgspec.json.encode({"model": model, **ROUTES[route].trivial}))


def describe(client: httpx.Client, model: str | None, *, needs_list: bool = False) -> ServerInfo:
    """Raises ConfigError for a wrong key, URL or model, and httpx's errors while the server is not up.

    A key may be allowed to chat and not to list models. Without `needs_list`, only a request can then show it wrong.
    """
    url = str(client.base_url).rstrip("/")
    response = client.get("/v1/models")
    if response.status_code in (401, 403) and (needs_list or model is None):
        if_right = "" if needs_list else " If it may not list models, pass model=."
        raise ConfigError(f"{url} refused the key (HTTP {response.status_code}). Pass the right api_key.{if_right}")
    if response.status_code >= 500 or response.status_code in (408, 429):
        response.raise_for_status()
    try:
        served = {entry["id"]: entry for entry in response.json()["data"]}
    except (ValueError, KeyError, TypeError):
        if model is None:
            raise ConfigError(
                f"{url}/v1/models gave HTTP {response.status_code} and no list of models. Pass model=, and the base "
                "URL of an OpenAI-compatible server, such as http://host:8000."
            ) from None
        return ServerInfo(model)
    bases = [name for name, entry in served.items() if not entry.get("parent")]
    if model is None and len({served[name].get("root") or name for name in bases}) == 1:
        model = bases[0]
    version = None
    if all(entry.get("owned_by", "vllm") == "vllm" for entry in served.values()):
        with suppress(ValueError, KeyError, TypeError):
            version = str(client.get("/version").json()["version"])
    # vLLM lists all that it serves. A gateway may not.
    if model is None or (version and model not in served):
        problem = "No model was named" if model is None else f"The model {model!r} is not served"
        raise ConfigError(f"{problem}. {url} serves {', '.join(list(served)[:20])}: pass one as model=.")
    entry = served.get(model, {"owned_by": None})
    return ServerInfo(
        model,
        version,
        entry.get("max_model_len") or _context_of_llama_cpp(entry, served),
        weights=entry.get("root"),
        variant=response.headers.get(VARIANT_HEADER, ""),
        adapters=tuple((name, str(one.get("root"))) for name, one in served.items() if one.get("parent")),
        owner=entry.get("owned_by", ""),
        listed=tuple(served),
    )


def _context_of_llama_cpp(entry: dict[str, Any], served: dict[str, Any]) -> int | None:
    """Returns the context that llama.cpp reports. With one model, it answers to any name."""
    meta = (next(iter(served.values())) if len(served) == 1 else entry).get("meta")
    context = meta.get("n_ctx") if isinstance(meta, dict) else None
    return context if isinstance(context, int) and context > 0 else None


def find_route(client: httpx.Client, address: Address, info: ServerInfo, timeout: float) -> tuple[ServerInfo, Reply]:
    """Sends one real request to each kind of route until one answers; else gives the most telling reply."""
    refusals = []
    for route in INFERENCE_ROUTES:
        body, refused = msgspec.json.decode(trivial_request(info.model, route).body), []
        if route == CHAT and info.version and versions.has(info.version, "chat_template_kwargs"):
            body["chat_template_kwargs"] = _SWITCHES
        while True:
            response = client.post(route, json=body, timeout=timeout)
            reply = as_received(address, route, Reply(response.status_code, response.content))
            named = [name for name, word in _REFUSALS.items() if name in body and word in reply.reason]
            if reply.status not in (400, 422) or not named:
                break
            refused.append(named[0])
            del body[named[0]]
            if named[0] == "max_tokens":
                body["max_completion_tokens"] = 256  # such a model thinks, and fails if it has no room to
        if reply.status == 200:
            return dataclasses.replace(info, route=route, refused_fields=tuple(refused)), reply
        # Some versions refuse a route under HTTP 200.
        if reply.status in (402, 408, 429) or (response.status_code >= 500 and response.status_code != 501):
            return info, reply
        refusals.append(reply)
    return info, min(refusals, key=lambda refusal: refusal.status == 404)


def with_chat_template(client: httpx.Client, info: ServerInfo) -> ServerInfo:
    """Adds what a rendered chat and the tokenizer show of the model. Only vLLM renders one on request."""
    tokens: list[str] = []
    rendered = ""
    if info.version and info.route in (CHAT, None):
        turns = [{"role": role, "content": "Hi"} for role in ("system", "user", "assistant", "user")]
        switches = {} if "chat_template_kwargs" in info.refused_fields else {"chat_template_kwargs": _SWITCHES}
        for messages in (turns, turns[1:]):  # some templates refuse a system message
            body = {"model": info.model, "messages": messages, "return_token_strs": True, **switches}
            with suppress(httpx.HTTPError, ValueError, KeyError, TypeError):
                reply = client.post(TOKENIZE, json=body).json()
                tokens = reply.get("token_strs") or []
                rendered = client.post(DETOKENIZE, json={"model": info.model, "tokens": reply["tokens"]}).json()[
                    "prompt"
                ]
                break
    sample = rendered or "".join(tokens)
    found = markers.of_model(sample, tokens, chat_frame.special_tokens(info.weights or info.model))
    return dataclasses.replace(info, sample_prompt=sample, markers=found)


def read_metrics(client: httpx.Client) -> dict[str, float]:
    """Returns vLLM's metrics, summed over their labels, or of a share the largest.

    Empty where there are none to be had.
    """
    try:
        text = client.get("/metrics").text
    except httpx.HTTPError:
        return {}
    # Nine lines in ten are the buckets of histograms.
    wanted = "\n".join(line for line in text.splitlines() if line.startswith("vllm:") and "_bucket{" not in line)
    values = defaultdict[str, list[float]](list)
    with suppress(ValueError):
        for family in text_string_to_metric_families(wanted):
            for sample in family.samples:
                values[sample.name.removeprefix("vllm:").removesuffix("_total")].append(sample.value)
                if sample.name == "vllm:cache_config_info":
                    values["kv_cache_tokens"].append(_cache_tokens(sample.labels))
    return {name: max(each) if name.endswith("_perc") else sum(each) for name, each in values.items()}


def _cache_tokens(labels: Mapping[str, str]) -> int:
    """Returns the KV cache's size from the labels that describe it, or 0 if they do not say."""
    numbers = {name: int(value) for name, value in labels.items() if value.isdecimal()}
    if numbers.get("num_gpu_blocks") == 1:  # as for an encoder, which has no such cache
        return 0
    return numbers.get("kv_cache_size_tokens") or numbers.get("num_gpu_blocks", 0) * numbers.get("block_size", 0)


def describe_any(addresses: Sequence[Address], model: str | None, *, may_differ: bool = False) -> ServerInfo:
    """Asks every server, so that a wrong key or model shows on any. Raises httpx's error if none is up."""
    info, failure = None, None
    for address in addresses:
        try:
            with connect(address) as client:
                found = describe(client, info.model if info else model)
                if info is None or found.owner is None:
                    routed = _with_route(client, address, found)
                    info = info or routed
                if not may_differ:
                    _check_weights(info, found, address)
        except httpx.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise ConfigError(f"{address.url}: {error}. Point SSL_CERT_FILE at its CA's file.") from None
            failure = error
    if info is None:
        raise failure or httpx.ConnectError("no URL")
    return info


def _with_route(client: httpx.Client, address: Address, info: ServerInfo) -> ServerInfo:
    try:
        # vLLM takes the usual fields, so its full queue is no reason to wait here.
        info, reply = find_route(client, address, info, timeout=5 if info.version else 60)
    except httpx.HTTPError:
        return with_chat_template(client, info)
    if reply.status in (401, 403):
        raise ConfigError(f"{client.base_url} refused the key: {reply.reason}. Pass the right api_key.")
    if reply.status == 402:
        raise InferenceError(out_of_credit(reply.reason))
    if address.url.endswith("/serving-endpoints"):  # Databricks
        info = dataclasses.replace(info, refused_fields=(*info.refused_fields, "pattern"))
    if info.owner is None and reply.status in (400, 404, 405):
        raise ConfigError(f"{client.base_url} does not serve {info.model!r}: {reply.reason}. Check the URL and model=.")
    return with_chat_template(client, info)


def serves_same_weights(info: ServerInfo, address: Address) -> bool:
    """Checks a server's weights, and returns False if it cannot be asked now.

    Raises ConfigError if it reports other weights than `info` has.
    """
    try:
        with connect(address) as client:
            found = describe(client, info.model)
    except (httpx.HTTPError, ConfigError):
        return False
    _check_weights(info, found, address)
    return True


def _check_weights(first: ServerInfo, other: ServerInfo, address: Address) -> None:
    if first.variant != other.variant:
        raise ConfigError(f"Of the URLs, only some are the simulated engine. Compare {address.url} with the others.")
    if first.weights and other.weights and first.weights.rstrip("/") != other.weights.rstrip("/"):
        raise ConfigError(
            f"The URLs serve different weights under the name {first.model!r}: {address.url} reports {other.weights}, "
            f"and another reports {first.weights}. If those are the same files, say so with weights='a name for them'."
        )


def wait_for_description(addresses: Sequence[Address], model: str | None, *, may_differ: bool) -> ServerInfo:
    deadline = time.monotonic() + _FIRST_CONTACT
    while True:
        try:
            return describe_any(addresses, model, may_differ=may_differ)
        except httpx.HTTPError as error:
            if time.monotonic() > deadline:
                urls = ", ".join(address.url for address in addresses)
                raise ServerLostError(f"{urls} cannot be reached: {error}. Check the URL and the server.") from None
            time.sleep(1)
