"""The training and evaluation loops, data-parallel when there is a process group."""

from pathlib import Path

import torch
from torch import Tensor, nn

from tiny_trainer import checkpoint, data, data_parallel
from tiny_trainer.model import next_token_loss
from tiny_trainer.schedule import warmup_cosine

HELD_OUT_SEED = 1_000_000
STEPS_PER_CHECKPOINT = 5


def train(
    model: nn.Module,
    batch_size: int,
    steps: int,
    learning_rate: float = 0.1,
    checkpoint_path: Path | None = None,
) -> list[float]:
    """Returns the loss of each step that it ran. It goes on from the checkpoint, if any."""
    data_parallel.broadcast_parameters(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=learning_rate, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: warmup_cosine(step, steps))
    state = model, optimizer, schedule
    done = checkpoint.load(checkpoint_path, *state) if checkpoint_path else 0
    losses = []
    for step in range(done, steps):
        loss = next_token_loss(model, _own_batch(model, batch_size, seed=step))
        optimizer.zero_grad()
        loss.backward()
        data_parallel.average_gradients(model)
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        optimizer.step()
        schedule.step()
        losses.append(data_parallel.mean_over_ranks(loss.detach()).item())
        if checkpoint_path and ((step + 1) % STEPS_PER_CHECKPOINT == 0 or step + 1 == steps):
            checkpoint.save(checkpoint_path, step + 1, *state)
    return losses


@torch.no_grad()
def evaluate(model: nn.Module, batch_size: int) -> float:
    """The loss on a held-out batch."""
    loss = next_token_loss(model, _own_batch(model, batch_size, seed=HELD_OUT_SEED))
    return data_parallel.mean_over_ranks(loss).item()


def _own_batch(model: nn.Module, batch_size: int, seed: int) -> Tensor:
    whole = data.make_batch(batch_size, seed)
    own = data.shard(whole, data_parallel.rank(), data_parallel.world_size())
    return own.to(next(model.parameters()).device)
