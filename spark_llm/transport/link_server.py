"""The listening end of a DriverLink."""

from __future__ import annotations

import secrets
import socket
import socketserver
from collections.abc import Callable, Mapping
from contextlib import suppress

from spark_llm.transport.driver_link import MAX_LINE, Envelope, Message, seal, unseal

Receiver = Callable[[Message], object]


class LinkServer(socketserver.ThreadingTCPServer):
    """Gives each message that is signed with the secret to its recipient, and sends back what that returns."""

    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = 1024

    def __init__(self, host: str, port: int, secret: bytes, receivers: Mapping[str, Receiver]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.secret = secret
        self.receivers = receivers
        super().__init__((host, port), _Handler)


class _Handler(socketserver.StreamRequestHandler):
    server: LinkServer
    timeout = 5

    def handle(self) -> None:
        secret = self.server.secret
        with suppress(OSError):
            nonce = secrets.token_hex(16).encode() + b"\n"
            self.wfile.write(nonce)
            line = self.rfile.readline(MAX_LINE)
            envelope = unseal(secret, line, nonce, Envelope)
            if envelope and (receiver := self.server.receivers.get(envelope.recipient)):
                if envelope.on_close:
                    with suppress(OSError):
                        self.rfile.read(1)
                self.wfile.write(seal(secret, receiver(envelope.message), line[:64]))
