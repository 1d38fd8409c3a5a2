"""torchrun --nproc-per-node 4 -m tiny_trainer CHECKPOINT"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tiny_trainer.model import Transformer
from tiny_trainer.training import train

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
torch.manual_seed(0)
losses = train(Transformer(32).cuda(), batch_size=16, steps=20, checkpoint_path=Path(sys.argv[1]))
if dist.get_rank() == 0 and losses:
    print(f"{len(losses)} steps in this run, last loss {losses[-1]:.6f}")
dist.destroy_process_group()
