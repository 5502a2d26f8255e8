"""A simulated engine over several nodes. As in vLLM, a head that loses a follower hangs, and still looks healthy."""

from __future__ import annotations

import argparse
import asyncio
from collections.abc import Callable
from contextlib import suppress


async def gather(options: argparse.Namespace, on_loss: Callable[[], None]) -> None:
    """Returns once every follower has connected."""
    arrivals = asyncio.Semaphore(0)

    async def hold(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        arrivals.release()
        with suppress(OSError):
            await reader.read()
        on_loss()

    if options.nnodes > 1:
        await asyncio.start_server(hold, options.master_addr, options.master_port)
    for _ in range(options.nnodes - 1):
        await arrivals.acquire()


async def follow(options: argparse.Namespace) -> None:
    while True:
        with suppress(OSError):
            _connection = await asyncio.open_connection(options.master_addr, options.master_port)
            print(f"INFO Following as rank {options.node_rank}.", flush=True)
            await asyncio.Event().wait()
        await asyncio.sleep(0.1)
