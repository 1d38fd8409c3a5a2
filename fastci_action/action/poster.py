"""The one process that holds the token: `python -m fastci_action.action.poster`.

Tests can change any file that their user owns, and so whatever a later step would run. The poster
therefore starts before them, loads all that it will need, and then only waits for a text to post.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from fastci_action.action import linux
from fastci_action.action.suite import current_thread
from fastci_action.errors import UserError
from fastci_action.publish.thread import Thread

_SOCKET = "socket"  # in the working directory, as a whole path may be too long for an address
_LONGEST_TEXT = 1 << 20
_POLL_SECONDS = 1


def start() -> Path:
    """Returns the folder in which it listens."""
    folder = Path(tempfile.mkdtemp(prefix="fastci.poster-", dir=os.environ["RUNNER_TEMP"]))
    environment = dict(os.environ)
    token = environment.pop("GITHUB_TOKEN", "")  # /proc shows a process's first environment
    process = subprocess.Popen(
        [sys.executable, *sys.orig_argv[1:], "serve"],
        cwd=folder,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    assert process.stdin
    assert process.stdout
    with process.stdin as pipe:
        pipe.write(token.encode())
    if problem := process.stdout.read():  # which is closed once it is ready
        raise UserError(problem.decode(errors="replace"))
    return folder


def send(folder: Path, text: str) -> str:
    """Ends the poster, and returns a sentence on what it did. An empty text is not posted."""
    os.chdir(folder)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(_SOCKET)
        connection.sendall(text.encode())
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile(encoding="utf-8") as answer:
            status, _, sentence = answer.read().partition(" ")
    if status != "done":
        raise UserError(sentence or "the process that posts the comment has ended")
    return sentence


def _serve(thread: Thread) -> None:
    linux.hide_memory()
    os.environ["GITHUB_TOKEN"] = sys.stdin.read()
    _pin_certificates()
    from fastci_action.publish.comments import post  # PyGithub is slow to import

    # However this run ends, no earlier verdict stays. It also loads what a request needs.
    with suppress(UserError):
        advice = "The run is under way, or has ended before FastCI could report."
        post(thread, thread.without_result("⏳ FastCI", advice), only_replaces=True)
    sys.meta_path.clear()

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(_SOCKET)
        listener.listen()
        with open(os.devnull, "w") as nowhere:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(nowhere.fileno(), stream.fileno())
        if not (connection := _accept(listener)):
            return
    with connection, connection.makefile(encoding="utf-8") as received:
        try:
            text = received.read(_LONGEST_TEXT)
            answer = f"done {post(thread, text) if text else 'There is nothing to post.'}"
        except Exception as error:
            answer = f"failed {error}"
        connection.sendall(answer.encode())


def _accept(listener: socket.socket) -> socket.socket | None:
    """None once the job is over, when the runner empties its temporary folder."""
    listener.settimeout(_POLL_SECONDS)
    while os.path.exists(_SOCKET):
        with suppress(TimeoutError):
            return listener.accept()[0]
    return None


def _pin_certificates() -> None:
    """requests reads them again for each connection."""
    from requests.utils import DEFAULT_CA_BUNDLE_PATH

    chosen = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    if (bundle := Path(chosen or DEFAULT_CA_BUNDLE_PATH)).is_file():
        os.environ["REQUESTS_CA_BUNDLE"] = linux.private_copy(bundle)


def main() -> None:
    if not (thread := current_thread()):
        return
    if sys.argv[1:] == ["serve"]:
        _serve(thread)
    else:
        with open(os.environ["GITHUB_OUTPUT"], "a", encoding="utf-8") as outputs:
            outputs.write(f"folder={start()}\n")


if __name__ == "__main__":
    main()
