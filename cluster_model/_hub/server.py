"""Carries messages between processes and the hub, over a Unix socket."""

import os
import select
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection

import msgspec

from cluster_model._hub.hub import Hub
from cluster_model._protocol import Message, Reply

_WATCH_SECONDS = 0.25
_decoder = msgspec.json.Decoder(Message)


class Server:
    """Only the owner of the socket's folder can connect. Each connection has its own thread."""

    def __init__(self, address: str, hub: Hub, stall_timeout: float) -> None:
        self._address, self._hub = address, hub
        self._lock = threading.Lock()  # the hub sees one message at a time
        self._connections: set[_Connection] = set()
        self._bug: Exception | None = None
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address)
        self._listener.listen(socket.SOMAXCONN)
        self._marker = f"{address}-end"
        self._accept_in_background()
        self._is_closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, args=[stall_timeout], daemon=True)
        self._watcher.start()

    def drain(self) -> None:
        """Handle all that has been sent, and end every connection."""
        if self._listener.fileno() >= 0:
            self._end_connections()
            self._accept_in_background()
        if self._bug:
            raise RuntimeError("the hub of the simulated cluster failed") from self._bug

    def end_jobs(self) -> None:
        with self._lock:
            self._hub.end_jobs()

    def close(self) -> None:
        self._is_closing.set()
        self._watcher.join()
        self._end_connections()
        self._listener.close()

    def _watch(self, stall_timeout: float) -> None:
        try:
            while not self._is_closing.wait(_WATCH_SECONDS):
                with self._lock:
                    self._hub.end_stalls(stall_timeout)
        except Exception as error:
            self._bug = self._bug or error

    def _accept_in_background(self) -> None:
        self._acceptor = threading.Thread(target=self._accept, name="fastci-hub", daemon=True)
        self._acceptor.start()

    def _accept(self) -> None:
        while True:
            peer, name = self._listener.accept()
            if name == self._marker:
                peer.close()
                return
            connection = _Connection(peer)
            connection.reader = threading.Thread(target=self._serve, args=[connection], daemon=True)
            with self._lock:
                self._connections.add(connection)
            connection.reader.start()

    def _end_connections(self) -> None:
        # Connections are accepted in order, so none is left in the queue behind this one.
        with socket.socket(socket.AF_UNIX) as marker:
            marker.bind(self._marker)
            marker.connect(self._address)
            self._acceptor.join()
        os.unlink(self._marker)
        with self._lock:
            connections = list(self._connections)
            for connection in connections:
                connection.cut()
        for connection in connections:
            connection.reader.join()

    def _serve(self, connection: "_Connection") -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    message, blobs = connection.receive()
                    with self._lock:
                        self._hub.handle(connection.reply, message, blobs)
        except Exception as error:  # ending the connection fails the rank rather than hang it
            self._bug = self._bug or error
        with self._lock:
            self._hub.disconnect(connection.reply, stopped=connection.was_cut)
            self._connections.discard(connection)
        connection.close()


class _Connection:
    reader: threading.Thread

    def __init__(self, peer: socket.socket) -> None:
        self._socket = peer
        self._frames = Connection(peer.dup().detach())
        # A rank that has stopped reading must not hold up the others.
        self._writer = ThreadPoolExecutor(1)
        self.was_cut = False

    def receive(self) -> tuple[Message, list[bytes]]:
        message = _decoder.decode(self._frames.recv_bytes())
        return message, [self._frames.recv_bytes() for _ in range(message.blobs)]

    def reply(self, reply: Reply, blobs: Sequence[bytes]) -> None:
        self._writer.submit(self._write, [msgspec.json.encode(reply), *blobs])

    def _write(self, frames: list[bytes]) -> None:
        with suppress(OSError):  # the reader sees the same end
            for frame in frames:
                self._frames.send_bytes(frame)

    def cut(self) -> None:
        """What has already arrived can still be read."""
        poll = select.poll()
        poll.register(self._socket, select.POLLHUP)
        self.was_cut = not poll.poll(0)
        self._shut_down()

    def close(self) -> None:
        self._shut_down()
        self._writer.shutdown()
        self._frames.close()
        self._socket.close()

    def _shut_down(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
