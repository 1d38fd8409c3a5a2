"""The socket on which a worker's processes ask what to do. What they did is in their logs."""

import json
import selectors
import socket
import time
from collections.abc import Sequence, Sized
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

_ANSWER_SECONDS = 30  # of a checkpoint, which has only to fork or to wait


class AsksForTests(Struct, tag=True):
    """pytest has collected."""


class AtBarrier(Struct, tag=True):
    """One of a launcher's ranks has ended a test."""

    ranks: int
    state: str


class Forkable(Struct, tag=True):
    """A checkpoint of one of so many ranks waits at the other end."""

    ranks: int


class Willing(Struct, tag=True):
    """Whether a fork of this checkpoint would now be as good as a new pytest."""

    is_so: bool


class Forked(Struct, tag=True):
    pid: int


class Exited(Struct, tag=True):
    status: int


_decoder = msgspec.json.Decoder(Willing | AsksForTests | AtBarrier | Forkable | Forked | Exited)


class ForkOrder(Struct):
    files: Sequence[str] | None  # to have collected; None for all
    number: int  # another for each batch
    is_traced: bool


class Channel(ExitStack):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.willing: dict[socket.socket, bool] = {}
        self.forks: dict[socket.socket, int] = {}  # each checkpoint's, by its id
        self.statuses: dict[socket.socket, int] = {}  # of those, in the order that they ended
        self._request: bytes | None = None
        self._asking: list[socket.socket] = []
        self._at_barrier: dict[socket.socket, str] = {}
        self._checkpoints: dict[socket.socket, int] = {}
        self._listener = self.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(str(path))
        self._listener.listen(socket.SOMAXCONN)
        self._selector = self.enter_context(selectors.DefaultSelector())
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._unread: dict[socket.socket, bytes] = {}
        self.callback(self._hang_up)

    @property
    def ranks_to_fork(self) -> int:
        """0 unless every rank has a checkpoint."""
        count = len(self._checkpoints)
        return count if set(self._checkpoints.values()) == {count} else 0

    def answer_with(self, request: object | None) -> None:
        """None keeps those waiting that ask for tests."""
        self._request = None if request is None else _line(request)
        self._answer()

    def can_fork(self, files: Sequence[str] | None) -> bool:
        self.willing = {}
        self._tell_checkpoints({"files": files}, self.willing)
        return 0 < self.ranks_to_fork == sum(self.willing.values())

    def fork(self, order: ForkOrder) -> None:
        self.forks, self.statuses, self._at_barrier = {}, {}, {}
        self._tell_checkpoints(msgspec.structs.asdict(order), self.forks)

    def wait_for(self, answers: Sized, seconds: float = _ANSWER_SECONDS) -> None:
        """Until each checkpoint has given one."""
        deadline = time.monotonic() + seconds
        while len(answers) < self.ranks_to_fork and time.monotonic() < deadline:
            self.serve(deadline - time.monotonic())

    def _tell_checkpoints(self, order: object, answers: Sized) -> None:
        for checkpoint in self._checkpoints:
            _send(checkpoint, _line(order))
        self.wait_for(answers)

    def serve(self, seconds: float) -> None:
        """Returns early once it has had something to do."""
        for key, _ in self._selector.select(seconds):
            if key.fileobj is self._listener:
                connection, _ = self._listener.accept()
                self._unread[connection] = b""
                self._selector.register(connection, selectors.EVENT_READ, connection)
            else:
                self._read(key.data)

    def _read(self, connection: socket.socket) -> None:
        chunk = b""
        with suppress(ConnectionError):
            chunk = connection.recv(1 << 16)
        *lines, self._unread[connection] = (self._unread[connection] + chunk).split(b"\n")
        for line in lines:
            self._take(connection, _decoder.decode(line))
        if not chunk:
            self._selector.unregister(connection)
            self._checkpoints.pop(connection, None)
            del self._unread[connection]
            connection.close()

    def _take(self, connection: socket.socket, message: Struct) -> None:
        match message:
            case AsksForTests():
                self._asking.append(connection)
                self._answer()
            case AtBarrier():
                self._at_barrier[connection] = message.state
                if len(self._at_barrier) == message.ranks:
                    are_in_step = set(self._at_barrier.values()) in ({"passed"}, {"failed"})
                    while self._at_barrier:
                        _send(self._at_barrier.popitem()[0], _line(are_in_step))
            case Forkable():
                self._checkpoints[connection] = message.ranks
            case Willing():
                self.willing[connection] = message.is_so
            case Forked():
                self.forks[connection] = message.pid
            case Exited():
                self.statuses[connection] = message.status

    def _hang_up(self) -> None:
        for connection in self._unread:
            connection.close()

    def _answer(self) -> None:
        while self._request and self._asking:
            _send(self._asking.pop(), self._request)


def _line(message: object) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _send(connection: socket.socket, line: bytes) -> None:
    with suppress(OSError):  # its process has gone, which shows elsewhere
        connection.sendall(line)
