"""Our own web server. It counts its traffic, and can be slow or go wrong on demand."""

import os
import re
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Literal, Self
from urllib.parse import parse_qsl, unquote

CHUNK = 256 << 10
#: A reply with this status is no reply: the connection is reset.
RESET = 0


@dataclass
class Request:
    method: str
    # As it was sent, with its query.
    target: str
    # Their names are in lower case.
    headers: dict[str, str]
    body: bytes
    # How many bytes of a file its reply carried.
    sent: int = 0
    # How many bytes of its own body have arrived.
    received: int = 0

    @property
    def path(self) -> str:
        return unquote(self.target.partition("?")[0])

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.target.partition("?")[2]))

    @property
    def span(self) -> range | None:
        found = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", ""))
        return range(int(found[1]), int(found[2]) + 1) if found else None


@dataclass
class Reply:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes | tuple[Path, range] = b""
    # After this many bytes of a file, the connection ends in the way that `ending` names.
    cut: int | None = None
    ending: Literal["close", "reset", "stall"] = "close"
    # This part of it never ends, though a byte of it comes every 20 ms.
    drips: Literal["head", "body"] | None = None


def file_reply(path: Path, span: range | None) -> Reply:
    if not path.is_file():
        return Reply(404)
    status = path.stat()
    size, headers = status.st_size, {"ETag": tag_of(path)}
    headers["Last-Modified"] = formatdate(status.st_mtime, usegmt=True)
    if span is None:
        return Reply(200, headers, (path, range(size)))
    if span.start >= size:
        return Reply(416, {"Content-Range": f"bytes */{size}"})
    span = range(span.start, min(span.stop, size))
    headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{size}"
    return Reply(206, headers, (path, span))


def tag_of(path: Path) -> str:
    status = path.stat()
    return f'"{status.st_ino:x}-{status.st_mtime_ns:x}"'


def files_below(folder: Path) -> dict[str, Path]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path for path in paths}


class Link:
    """Holds the bytes that pass, on any number of connections, to a rate in bytes a second."""

    def __init__(self, rate: float = float("inf")) -> None:
        self.rate, self.free_at, self.lock = rate, 0.0, threading.Lock()

    def carry(self, count: int) -> None:
        with self.lock:
            # A sleep that overshoots a little is made up for.
            self.free_at = max(self.free_at, time.monotonic() - 0.02) + count / self.rate
            wait = self.free_at - time.monotonic()
        if wait > 0:
            time.sleep(wait)


class Web(ThreadingHTTPServer):
    """Serves a folder for the length of a `with` block."""

    request_queue_size = 256

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.requests: list[Request] = []
        # Seconds before each reply, and bytes a second for each connection.
        self.delay, self.rate = 0.0, float("inf")
        # All uploads share it.
        self.uplink = Link()
        # Whether an upload's bytes are dropped as they arrive.
        self.discards = False
        # It sees a request before its body, and may answer in the server's place.
        self.intercept: Callable[[Request], Reply | None] = lambda _request: None
        # It may change a reply, or return another.
        self.tamper: Callable[[Request, Reply], Reply | None] = lambda _request, _reply: None
        self.stopping = threading.Event()
        # One for each connection that is still being served.
        self.handlers: set[object] = set()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stopping.set()
        self.shutdown()
        self.server_close()

    def answer(self, request: Request) -> Reply:
        return file_reply(self.folder / request.path.lstrip("/"), request.span)

    def take(self) -> list[Request]:
        """The requests since the last call."""
        taken, self.requests = self.requests, []
        return taken


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Web

    def handle(self) -> None:
        self.server.handlers.add(self)
        with suppress(ConnectionError):
            super().handle()
        self.server.handlers.remove(self)

    def log_message(self, format: str, *args: object) -> None:
        pass

    def do_GET(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, b"")
        size = int(headers.get("content-length", 0))
        reply = self.server.intercept(request)
        is_reset = reply is not None and reply.status == RESET
        self.receive(request, size // 2 if is_reset else size)
        if self.server.stopping.is_set():
            raise ConnectionAbortedError
        self.server.requests.append(request)
        time.sleep(self.server.delay)
        if reply is None:
            reply = self.server.answer(request)
            reply = self.server.tamper(request, reply) or reply
        if size > CHUNK:
            request.body = b""
        if reply.status == RESET:
            self.break_off("reset")
        length = len(reply.body if isinstance(reply.body, bytes) else reply.body[1])
        self.send_response(reply.status)
        if reply.drips == "head":
            self.flush_headers()
            self.drip()
        for name, value in ({"Content-Length": str(length)} | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if request.method == "HEAD":
            return
        if reply.drips == "body":
            self.drip()
        if isinstance(reply.body, bytes):
            self.wfile.write(reply.body)
        else:
            self.send_file(request, reply.body[0], reply.body[1][: reply.cut])
        if reply.cut is not None and reply.cut < length:
            self.break_off(reply.ending)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def receive(self, request: Request, size: int) -> None:
        chunks, connection = [], Link(self.server.rate)
        while left := size - request.received:
            if not (chunk := self.rfile.read(min(left, CHUNK))):
                raise ConnectionAbortedError
            request.received += len(chunk)
            connection.carry(len(chunk))
            self.server.uplink.carry(len(chunk))
            if request.method != "PUT" or not self.server.discards:
                chunks.append(chunk)
        request.body = b"".join(chunks)

    def send_file(self, request: Request, path: Path, span: range) -> None:
        started = time.monotonic()
        with path.open("rb") as file:
            while left := len(span) - request.sent:
                offset, count = span.start + request.sent, min(left, CHUNK)
                # Counted first, so that a client never has bytes that are not counted yet.
                request.sent += count
                time.sleep(max(0, started + request.sent / self.server.rate - time.monotonic()))
                sent = os.sendfile(self.connection.fileno(), file.fileno(), offset, count)
                if not sent:
                    raise ConnectionAbortedError
                request.sent -= count - sent

    def drip(self) -> None:
        while not self.server.stopping.wait(0.02):
            self.wfile.write(b"x")
        raise ConnectionAbortedError

    def break_off(self, ending: str) -> None:
        if ending == "stall":
            self.server.stopping.wait()
        if ending == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.connection.detach())
        raise ConnectionAbortedError
