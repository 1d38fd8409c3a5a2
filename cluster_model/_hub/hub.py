"""Sorts processes into worlds, and collects what happened in them."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from c4 import Failure
from c4.recovery import Decision, decide
from cluster_model._events import DeviceUse, Event, Fault, StandInUse
from cluster_model._faults.injector import Injector
from cluster_model._findings import joined
from cluster_model._hardware import Hardware
from cluster_model._protocol import (
    Accept,
    Arm,
    Call,
    Death,
    Disarm,
    Exit,
    Find,
    Join,
    Message,
    Reply,
    Sample,
    Step,
    Use,
)
from cluster_model._world.rank import Answer, Rank
from cluster_model._world.world import World


class Hub:
    def __init__(self, root: Path, hardware: Hardware, injector: Injector) -> None:
        self._root, self._hardware, self._injector = root, hardware, injector
        self._uses: list[DeviceUse | StandInUse] = []
        self._samples: list[Sample] = []
        self._finds: list[Find] = []
        self._accepts: list[Accept] = []
        self._tables: dict[object, Any] = {}  # each rank sends the same names at each step
        self._worlds: list[World] = []
        self._recovered = 0  # how many of them `recover` has seen
        self._joined: dict[Answer, tuple[World, Rank]] = {}
        self._forming: dict[str, list[World]] = defaultdict(list)  # by name, oldest first
        self._exits: dict[str, dict[int, Failure | None]] = defaultdict(dict)  # by launch

    def handle(self, sender: Answer, message: Message, blobs: list[bytes]) -> None:
        """`sender` stands for its connection, and takes the replies."""
        match message:
            case Use():
                self._uses.append(DeviceUse(message.session, message.at, message.device))
            case Sample():
                message.names = self._tables.setdefault(message.names, message.names)
                message.shapes = self._tables.setdefault(message.shapes, message.shapes)
                message.sketches = tuple(blobs)
                self._samples.append(message)
            case Call():
                self._uses.append(StandInUse(message.session, message.at, message.library))
            case Find():
                self._finds.append(message)
            case Accept():
                self._accepts.append(message)
            case Join():
                world = self._world_for(message)
                self._joined[sender] = world, world.admit(message, sender)
                self._tell_of_exits(world)
            case Exit():
                self._exits[message.launch][message.index] = message.failure
                for worlds in self._forming.values():
                    for world in worlds:
                        self._tell_of_exits(world)
            case Death():
                for world in self._worlds:
                    world.membership.explain_death(message.pid, message.failure)
            case Arm():
                self._injector.hold(sender, message)
            case Disarm():
                sender(Reply(0, error=self._injector.release(sender)), ())
            case Step():
                self._injector.report(*self._joined[sender], message)
            case _:
                world, rank = self._joined[sender]
                world.handle(rank, message, blobs)

    def disconnect(self, sender: Answer, *, stopped: bool) -> None:
        self._injector.release(sender)
        if sender in self._joined:
            world, rank = self._joined.pop(sender)
            world.disconnect(rank, stopped=stopped)

    def end_stalls(self, seconds: float) -> None:
        for world in self._worlds:
            world.watchdog.end_if_stalled(seconds)

    def end_jobs(self) -> None:
        for world in self._worlds:
            world.watchdog.end()

    def events(self) -> list[Event]:
        faults = [fault for world in self._worlds for fault in self._faults(world)]
        events: list[Event] = [*self._uses, *self._hardware.collectives(), *faults]
        events += [*self._samples, *self._accepts, *joined(self._finds, self._accepts, self._root)]
        return sorted(events, key=lambda event: event.at)

    def recover(self) -> Decision | None:
        """For the first fault in the last world that has one, of those since the last call."""
        worlds, self._recovered = self._worlds[self._recovered :], len(self._worlds)
        for world in reversed(worlds):
            if faults := self._faults(world):
                decision = decide(faults[0].diagnosis, self._nodes(world), self._hardware.spares)
                for node, spare in decision.replaced.items():
                    self._hardware.replace(node, spare)
                return decision
        return None

    def _faults(self, world: World) -> list[Fault]:
        """Wrong values first, since they may be why a rank later failed."""
        return [*world.wrong_values(), *self._injector.labelled(world, world.stall())]

    def _nodes(self, world: World) -> dict[int, str]:
        gpus = {rank: self._hardware.usual_gpu(rank) for rank in range(world.membership.size)}
        gpus |= {rank.number: rank.gpu for rank in world.membership.members}
        return {rank: self._hardware.node_of(gpu) for rank, gpu in gpus.items()}

    def _world_for(self, join: Join) -> World:
        """Each init_process_group makes a new world, so no verdict reaches a later test."""
        name = f"{join.world}/{join.size}"
        worlds = self._forming[name] = [
            world
            for world in self._forming[name]
            if not world.membership.is_full and not (join.reusable and world.is_given_up)
        ]
        for world in worlds:
            if join.rank not in world.membership.by_rank:
                return world
        worlds.append(World(join.size, self._root, self._hardware))
        self._worlds.append(worlds[-1])
        return worlds[-1]

    def _tell_of_exits(self, world: World) -> None:
        launch = world.membership.launch
        if launch and world.membership.stop_expecting(self._exits[launch]):
            world.watchdog.check()
