"""Reads a file, and tells which of the two descriptions of a server it is."""

import os
from pathlib import Path

from cluster_model.topology._servers import SERVERS, Server
from forestcoll import TopologyError

_LARGEST = 1 << 20


def content_of(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            content = file.read(_LARGEST + 1)
    except OSError as error:
        raise TopologyError(f"it cannot be read: {error.strerror}") from error
    if len(content) > _LARGEST:
        raise TopologyError(f"it is larger than {_LARGEST >> 20} MiB")
    if not content.strip():
        raise TopologyError("it is empty")
    return content


def text_of(content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeError as error:
        raise TopologyError(f"it is not UTF-8 text; save it as that ({error})") from error


def server_from_file(path: str) -> Server:
    if not os.path.exists(path):
        raise TopologyError(f"the server {path!r} is no file, nor one of {', '.join(SERVERS)}")
    content = content_of(path)
    # NCCL's dumps are often named .txt. Each reader is imported only for its own files.
    if path.lower().endswith(".xml") or b"<system" in content:
        from cluster_model.topology._nccl import server_from_xml

        return server_from_xml(content)
    from cluster_model.topology._smi import server_from_matrix

    return server_from_matrix(text_of(content))
