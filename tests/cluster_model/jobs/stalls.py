"""Jobs that stall where no verdict is certain."""

import ctypes
import threading

import torch
import torch.distributed as dist
from scenarios import scenario


def load_batch():
    ctypes.PyDLL(None).pause()  # holds the GIL


@scenario(3)
def a_rank_is_stuck_in_its_loader(rank):
    dist.barrier()
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    if rank == 1:
        load_batch()
    work = dist.all_reduce(torch.ones(1).cuda(), async_op=True)
    while rank == 2 and not work.is_completed():
        pass
    work.wait()
