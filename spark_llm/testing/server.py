"""The simulated engine's HTTP server, and the faults that it commits on request."""

from __future__ import annotations

import argparse
import asyncio
import hashlib
import math
import os
import random
import ssl
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import msgspec
from aiohttp import web

from spark_llm.testing import group, model
from spark_llm.testing.api import Api, Json, Refusal, prompts_of
from spark_llm.testing.front_end import FrontEnd
from spark_llm.testing.gpu import Gpu, PrefixCache
from spark_llm.transport.messages import SIMULATED, VARIANT_HEADER

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def _json(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json")


def _tokenizer(route: Callable[[Json], Awaitable[Json]]) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return _json(await route(msgspec.json.decode(await request.read())))
        except Refusal as refused:
            return _json(refused.body, refused.status)

    return handle


class Server:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._gpu = Gpu(options.max_num_seqs, options.sim_speed, options.sim_kv_tokens)
        self._front = FrontEnd(options.api_server_count, options.sim_speed)
        self._adapters = dict(entry.partition("=")[::2] for entry in options.lora_modules)
        self._names = options.served_model_name or [options.model]
        self._api = Api(self._gpu, self._front, [*self._names, *self._adapters], options)
        self._key = options.api_key or os.environ.get("VLLM_API_KEY")
        self._random = random.Random(0)
        self._in_flight = 0
        self._reset()

    async def serve(self) -> None:
        api, options = self._api, self._options
        await group.gather(options, lambda: setattr(self._gpu, "is_hung", True))
        app = web.Application(client_max_size=1 << 30)
        routes = {"/v1/embeddings": api.embeddings, "/v1/score": api.score}
        if options.sim_kind != "embedding":
            routes = {"/v1/chat/completions": api.chat, "/v1/completions": api.completions}
        app.add_routes([web.post(path, self._inference(route)) for path, route in routes.items()])
        app.add_routes([web.get("/health", self._health), web.get("/version", self._version)])
        app.add_routes([web.get("/v1/models", self._models), web.get("/metrics", self._metrics)])
        app.add_routes([web.post(f"/{route.__name__}", _tokenizer(route)) for route in (api.tokenize, api.detokenize)])
        app.add_routes([web.route("*", "/sim", self._control)])
        is_old = aiohttp.__version__.startswith("3.8.")
        cancelling: Json = {} if is_old else {"handler_cancellation": True}
        runner = web.AppRunner(app, access_log=None, keepalive_timeout=5, **cancelling)
        await runner.setup()
        if is_old:
            _cancel_handlers_of_lost_clients(runner.server)
        if options.uds:
            await web.UnixSite(runner, options.uds, backlog=2048).start()
        else:
            tls = None
            if options.ssl_certfile:
                tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                tls.load_cert_chain(options.ssl_certfile, options.ssl_keyfile)
            await web.TCPSite(runner, options.host, options.port, backlog=2048, ssl_context=tls).start()
        print("INFO:     Application startup complete.", flush=True)
        await self._gpu.run()

    def _reset(self) -> None:
        self._faults: Json = {}
        self._gpu.is_hung, self._gpu.cache, self._gpu.speed = False, PrefixCache(), self._options.sim_speed
        self._gpu.sequences, self._front.speed, self._front.seconds = 0, self._options.sim_speed, 0.0
        self._gpu.seconds_if_full = 0.0
        self._seen: Counter[bytes] = Counter()
        self._recent: deque[Json] = deque(maxlen=100)
        self._stats: Json = {
            "requests": 0,
            "http_requests": 0,
            "refused": 0,
            "peak_in_flight": 0,
            "idle_seconds": 0.0,
            "first": None,
            "last": None,
        }

    async def _control(self, request: web.Request) -> web.Response:
        if request.method == "DELETE":
            self._reset()
        elif request.method == "POST":
            self._faults = await request.json()
            self._gpu.is_hung = bool(self._faults.get("hang"))
            self._gpu.speed = self._faults.get("speed", self._options.sim_speed)
            self._front.speed = math.inf if self._faults.get("free_front_end") else self._gpu.speed
        live = {
            "in_flight": self._in_flight,
            "sequences": self._gpu.sequences,
            "gpu_seconds_if_full": self._gpu.seconds_if_full,
            "front_end_seconds": self._front.seconds,
            "distinct": len(self._seen),
            "recent": list(self._recent),
        }
        return _json({**self._stats, **live})

    def _inference(self, route: Callable[[Json], Awaitable[Json]]) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            if refusal := self._unauthorized(request):
                return refusal
            raw, stats = await request.read(), self._stats
            stats.update(http_requests=stats["http_requests"] + 1, first=stats["first"] or time.time())
            rows = 0
            try:
                body = msgspec.json.decode(raw)
                # A batch of completions counts as one request for each of its prompts.
                prompts = prompts_of(body)
                parts = [raw] if len(prompts) < 2 else map(msgspec.json.encode, prompts)
                digests = [hashlib.md5(part, usedforsecurity=False).digest() for part in parts]
                self._seen.update(digests)
                if not self._in_flight and stats["last"]:
                    stats["idle_seconds"] += time.time() - stats["last"]
                self._in_flight += (rows := len(digests))
                stats.update(
                    requests=stats["requests"] + rows, peak_in_flight=max(stats["peak_in_flight"], self._in_flight)
                )
                if len(raw) < 100_000:
                    self._recent.append(body)
                if self._faults or b"[sim:" in raw:
                    await self._misbehave(request, model.directives(raw.decode()), self._seen[digests[0]])
                return _json(await route(body))
            except Refusal as refused:
                stats["refused"] += rows
                wait = self._faults.get("retry_after")
                return _json(refused.body, refused.status, {"Retry-After": str(wait)} if wait else None)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                return _json(Refusal(400, f"The request is malformed ({type(error).__name__}).").body, 400)
            finally:
                self._in_flight -= rows
                stats["last"] = time.time()

        return handle

    async def _misbehave(self, request: web.Request, asked: dict[str, str], times_seen: int) -> None:
        faults = self._faults
        if self._in_flight > faults.get("max_in_flight", self._in_flight):
            raise Refusal(429, "Too many requests are in flight.")
        has_run_out = self._gpu.sequences >= faults.get("fail_after", math.inf)
        if has_run_out or self._random.random() < faults.get("fail_rate", 0):
            raise Refusal(faults.get("status", 500), "A simulated fault.")
        if times_seen > int(asked.get("times") or times_seen):
            return
        if "delay" in asked:
            await asyncio.sleep(float(asked["delay"]))
        if "crash" in asked:
            print("RuntimeError: a simulated crash of the engine", flush=True)
            os._exit(1)
        if "hang" in asked:
            self._gpu.is_hung = True
        if "status" in asked:
            raise Refusal(int(asked["status"]), "A simulated fault.")
        if request.transport and ("reset" in asked or self._random.random() < faults.get("reset_rate", 0)):
            request.transport.abort()
            raise asyncio.CancelledError

    def _unauthorized(self, request: web.Request) -> web.Response | None:
        is_wrong = self._key and request.headers.get("Authorization") != f"Bearer {self._key}"
        return _json({"error": "Unauthorized"}, 401) if is_wrong else None

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def _version(self, request: web.Request) -> web.Response:
        return _json({"version": self._options.sim_version})

    async def _models(self, request: web.Request) -> web.Response:
        shared = {"object": "model", "root": self._options.model, "max_model_len": self._options.max_model_len}
        data = [{"id": name, "parent": None, **shared} for name in self._names]
        data += [
            {"id": name, "parent": self._names[0], **shared, "root": path} for name, path in self._adapters.items()
        ]
        return self._unauthorized(request) or _json({"object": "list", "data": data}, 200, {VARIANT_HEADER: SIMULATED})

    async def _metrics(self, request: web.Request) -> web.Response:
        gpu = self._gpu
        totals = ("prompt_tokens", "generation_tokens", "request_success", "prefix_cache_queries", "prefix_cache_hits")
        values: dict[str, float] = {f"{name}_total": gpu.counters[name] for name in totals}
        values.update(num_requests_running=len(gpu.running), num_requests_waiting=len(gpu.waiting))
        values.update(num_preemptions_total=gpu.counters["preemptions"], kv_cache_usage_perc=gpu.cache_usage)
        lines = [f'vllm:{name}{{engine="0"}} {value:f}\n' for name, value in values.items()]
        if tokens := self._options.sim_kv_tokens:
            lines.append(f'vllm:cache_config_info{{engine="0",kv_cache_size_tokens="{tokens}"}} 1.0\n')
        return web.Response(text="".join(lines))


def _cancel_handlers_of_lost_clients(server: Any) -> None:
    """Drops a request whose client has gone, as vLLM does. aiohttp 3.8 has no option for that."""
    forget = server.connection_lost

    def connection_lost(connection: Any, error: BaseException | None = None) -> None:
        if connection._task_handler:
            connection._task_handler.cancel()
        forget(connection, error)

    server.connection_lost = connection_lost
