"""The driver's end of the heartbeat. It lives as long as the process, to tell latecomers of `stop()`."""

from __future__ import annotations

import secrets
import threading
from dataclasses import replace

from spark_llm.log import logger
from spark_llm.spark.settings import ClusterSettings
from spark_llm.transport.driver_link import DriverLink
from spark_llm.transport.link_server import LinkServer, Receiver

WITHOUT_A_LINK = (
    "There is then no live progress, no server takes over from a failed one, and stop() and stats() need a free slot "
    "on each executor. Name a free port that executors can reach in spark.llm.driver.port."
)
_receivers: dict[str, Receiver] = {}
_links: dict[tuple[str, str, int], DriverLink] = {}
_secret = secrets.token_bytes(32)
_lock = threading.Lock()


def receive(link: DriverLink | None, receiver: Receiver) -> None:
    if link:
        _receivers[link.recipient] = receiver


def open_link(cluster: ClusterSettings) -> DriverLink | None:
    """Opens a link for one recipient. It listens where Spark's own driver does.

    None on Connect, where this process is not the driver.
    """
    host = "127.0.0.1" if cluster.manager == "local" else cluster.conf.get("spark.driver.host", "").strip("[]")
    if cluster.is_connect or not host:
        return None
    bind = host if cluster.manager == "local" else cluster.conf.get("spark.driver.bindAddress", host).strip("[]")
    port = int(cluster.number("spark.llm.driver.port") or 0)
    key = host, bind, port
    with _lock:
        if key not in _links:
            try:
                server = LinkServer(bind, port, _secret, _receivers)
            except OSError as error:
                place = f"spark.llm.driver.port={port}" if port else f"a port of {bind}"
                logger.warning("The driver cannot listen on %s (%s). %s", place, error.strerror, WITHOUT_A_LINK)
                return None
            threading.Thread(target=server.serve_forever, args=(60,), name="spark-llm-listener", daemon=True).start()
            _links[key] = DriverLink(host, server.server_address[1], _secret)
        return replace(_links[key], recipient=secrets.token_hex(8))
