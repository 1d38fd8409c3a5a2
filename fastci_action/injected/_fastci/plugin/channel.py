"""Messages on Unix sockets in the folder of logs, one JSON value a line.

`execute/channel.py` is FastCI's end. `_socket` is out of reach of the plugins that block `socket`.
"""

from __future__ import annotations

import _socket
import json
import os
from typing import Any

from _fastci.runtime.real_os import out_of_the_way, real

_new_socket, _decode = _socket.socket, json.JSONDecoder().decode
_FASTCI = f"{os.environ['FASTCI_LOGS']}/channel"


def ask(kind: str, **details: object) -> Any:
    """Waits for FastCI's answer."""
    descriptor = connect()
    try:
        send(descriptor, {"type": kind, **details})
        return receive(descriptor)
    finally:
        real.close(descriptor)


def connect(path: str = _FASTCI) -> int:
    connection = _new_socket(_socket.AF_UNIX)
    try:
        connection.settimeout(None)  # the project may have set a default
        connection.connect(path)
        return out_of_the_way(connection.fileno())
    finally:
        connection.close()


def listen(path: str) -> int:
    listener = _new_socket(_socket.AF_UNIX)
    try:
        listener.bind(path)
        listener.listen(_socket.SOMAXCONN)
        return out_of_the_way(listener.fileno())
    finally:
        listener.close()


def accept_waiting(descriptor: int) -> list[int]:
    accepted: list[int] = []
    try:
        listener = _new_socket(fileno=descriptor)
    except OSError:  # a test has closed it
        return accepted
    try:
        listener.setblocking(False)
        while True:
            accepted.append(listener._accept()[0])  # type: ignore[attr-defined]
    except BlockingIOError:
        return accepted
    finally:
        listener.detach()


def send(descriptor: int, message: object) -> None:
    line = real.encode(message).encode() + b"\n"
    while line:
        line = line[real.write(descriptor, line) :]


def receive(descriptor: int, timeout: float | None = None) -> Any:
    """None if the other end has gone, or the time is up."""
    connection, line = _new_socket(fileno=descriptor), bytearray()
    try:
        connection.settimeout(timeout)
        while not line.endswith(b"\n"):
            if not (chunk := connection.recv(1 << 16)):
                return None
            line += chunk
    except (TimeoutError, ConnectionError):
        return None
    finally:
        connection.detach()
    return _decode(line.decode())
