"""Lets the gloo subgroups of one job share a device, the thread that serves their sockets.

Each would have its own, and wait up to 10 ms for it to end. Megatron-LM makes some in each test.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SETTINGS = "GLOO_SOCKET_IFNAME", "GLOO_DEVICE_TRANSPORT", "TORCH_GLOO_LAZY_INIT"


def share(c10d: Any) -> None:
    from weakref import WeakKeyDictionary

    gloo: Any = vars(c10d).get("ProcessGroupGloo")
    if not hasattr(gloo, "_Options"):
        return
    create = gloo.__init__
    kept: WeakKeyDictionary[Any, dict[object, Any]] = WeakKeyDictionary()  # by default group

    def __init__(self: Any, *arguments: Any, **given: Any) -> None:
        job = c10d._world.default_pg
        is_torchs_call = len(arguments) == 3 and given.keys() == {"timeout"}
        if not is_torchs_call or type(job) is not c10d.ProcessGroup:
            create(self, *arguments, **given)
            return
        known, key = kept.setdefault(job, {}), (os.getpid(), *map(os.getenv, _SETTINGS))
        if key in known:
            options = gloo._Options()
            (options._devices, options._threads), options._timeout = known[key], given["timeout"]
            create(self, *arguments, options)
        else:
            create(self, *arguments, **given)
            known[key] = self.options._devices, self.options._threads

    gloo.__init__ = __init__
