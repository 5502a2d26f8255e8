"""The routes that we send to, and whether a reply from one holds an answer at all."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from spark_llm.transport.messages import (
    CHAT,
    COMPLETIONS,
    DETOKENIZE,
    EMBEDDINGS,
    MODERATIONS,
    RERANK,
    RESPONSES,
    SCORE,
    TOKENIZE,
    Address,
    Failure,
    Reply,
)
from spark_llm.transport.replies import (
    GAVE_UP,
    Completion,
    Detokenized,
    Images,
    Pooled,
    Response,
    Results,
    Tokenized,
    Video,
    decode,
    has_choices,
)

# OpenAI answers 429 to a request that is larger than the whole rate limit. Waiting cannot help that one.
_ABOVE_THE_RATE_LIMIT = re.compile(rb"request (is )?too large", re.I)
# It also answers 429 to an account that has no credit left.
_OUT_OF_CREDIT = re.compile(rb'(?<!\\)"(code|type)": ?"insufficient_quota"')
# llama.cpp answers 500 to a text that is too long to embed.
_ABOVE_THE_BATCH_SIZE = re.compile(rb"too large to process\. increase the physical batch size")
_ONE_TOKEN = {"max_tokens": 1, "temperature": 0}


@dataclass(frozen=True)
class Route:
    reply: type
    trivial: Mapping[str, Any] = field(default_factory=dict)
    """The least request that runs the model, without the model's name. Empty for a route that we never try."""
    is_of_openai: bool = False


ROUTES = {
    CHAT: Route(Completion, {"messages": [{"role": "user", "content": "Hi"}], **_ONE_TOKEN}, is_of_openai=True),
    COMPLETIONS: Route(Completion, {"prompt": "Hi", **_ONE_TOKEN}, is_of_openai=True),
    EMBEDDINGS: Route(Pooled, {"input": ["Hi"]}, is_of_openai=True),
    SCORE: Route(Pooled, {"text_1": ["Hi"], "text_2": ["Hi"]}),
    RESPONSES: Route(Response, is_of_openai=True),
    **dict.fromkeys((RERANK, "/v2/rerank", MODERATIONS), Route(Results)),
    **dict.fromkeys(("/v1/images/generations", "/v1/images/edits"), Route(Images)),
    "/v1/videos": Route(Video),
    TOKENIZE: Route(Tokenized),
    DETOKENIZE: Route(Detokenized),
}
INFERENCE_ROUTES = [path for path, route in ROUTES.items() if route.trivial]
OPENAI_ROUTES = [path for path, route in ROUTES.items() if route.is_of_openai]
ROUTES_THAT_VLLM_LACKS = (MODERATIONS, "/v1/images/generations", "/v1/images/edits", "/v1/videos")
BATCH_ROUTES = [path for path in ROUTES if path not in (TOKENIZE, DETOKENIZE)]


def as_received(address: Address, path: str, reply: Reply) -> Reply:
    """Returns the reply with its true status, and with no key in an error's words."""
    reply = _with_true_status(path, reply, address)
    return reply if reply.status == 200 else Reply(reply.status, address.without_key(reply.body))


def _with_true_status(path: str, reply: Reply, address: Address) -> Reply:
    """Proxies and gateways put error pages under HTTP 200, and must not have them taken for answers."""
    if reply.status == 429 and _ABOVE_THE_RATE_LIMIT.search(reply.body):
        return Reply(413, reply.body)
    if reply.status == 429 and _OUT_OF_CREDIT.search(reply.body):
        return Reply(402, reply.body)
    if reply.status == 500 and _ABOVE_THE_BATCH_SIZE.search(reply.body):
        return Reply(413, reply.body)
    if reply.status == 200:
        try:
            decode(reply.body, ROUTES[path].reply)
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            is_error_body = reply.body.startswith(b"{") and b'"error"' in reply.body[:40]
            reason = Reply(200, address.without_key(reply.body)).reason if is_error_body else str(error)
            is_final = GAVE_UP not in str(error) and has_choices(reply.body)
            said = f"The reply holds no answer in the form of OpenAI's API: {reason}".encode()
            return Reply(Failure.UNREADABLE if is_final else Failure.NO_ANSWER, said)
    return reply
