"""At the time limit, the hub ends a running rank with a signal. The rank first writes its stack.

`faulthandler` needs neither the GIL nor a thread, so this works wherever the rank is stuck.
"""

import faulthandler
import os
import signal

from _fastci_devices import settings

SIGNAL = signal.SIGRTMAX - 1
_files: list[int] = []


def prepare() -> str:
    """Returns the file that will hold the stack."""
    path = f"{settings.NOTES}/stack-{os.getpid()}"
    if not _files:
        _files.append(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
        faulthandler.register(SIGNAL, _files[0], chain=True)
    return path


def cancel() -> None:
    if _files:
        faulthandler.unregister(SIGNAL)
        os.close(_files.pop())
