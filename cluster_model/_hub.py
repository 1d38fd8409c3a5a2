"""Sorts processes into worlds, and collects what happened in them."""

from collections import defaultdict
from pathlib import Path

from c4 import Failure
from c4.recovery import Decision, decide
from cluster_model._events import DeviceUse, Event
from cluster_model._hardware import Hardware
from cluster_model._injector import Injector
from cluster_model._member import Answer, Member
from cluster_model._messages import Arm, Death, Disarm, Exit, Join, Message, Reply, Step, Use
from cluster_model._world import World


class Hub:
    def __init__(self, root: Path, hardware: Hardware, injector: Injector) -> None:
        self._root, self._hardware, self._injector = root, hardware, injector
        self._uses: list[DeviceUse] = []
        self._worlds: list[World] = []
        self._recovered = 0  # how many of them `recover` has seen
        self._forming: dict[str, list[World]] = defaultdict(list)  # by name, oldest first
        self._exits: dict[str, dict[int, Failure | None]] = defaultdict(dict)  # by launch

    def handle(
        self, member: Member | None, message: Message, blobs: list[bytes], answer: Answer
    ) -> Member | None:
        """Act on a message from `member`, and return who its connection now belongs to."""
        match message:
            case Use():
                self._uses.append(DeviceUse(message.session, message.at, message.device))
            case Join():
                world = self._world_for(message)
                member = world.admit(message, answer)
                self._tell_of_exits(world)
            case Exit():
                self._exits[message.launch][message.index] = message.failure
                for worlds in self._forming.values():
                    for world in worlds:
                        self._tell_of_exits(world)
            case Death():
                for world in self._worlds:
                    world.roster.explain_death(message.pid, message.failure)
            case Arm():
                answer(Reply(0, error=self._injector.arm(message.injections)), ())
            case Disarm():
                answer(Reply(0, error=self._injector.disarm()), ())
            case Step():
                assert member
                self._injector.report(member, message)
            case _ if member:
                member.world.handle(member, message, blobs)
            case _:
                raise ValueError(f"{message} came before its sender joined a world")
        return member

    def end_stalls(self, seconds: float) -> None:
        for world in self._worlds:
            world.end_if_stalled(seconds)

    def end_jobs(self) -> None:
        for world in self._worlds:
            world.end()

    def events(self) -> list[Event]:
        faults = [fault for world in self._worlds for fault in world.faults()]
        events: list[Event] = [*self._uses, *self._hardware.collectives(), *faults]
        return sorted(events, key=lambda event: event.at)

    def recover(self) -> Decision | None:
        """For the first fault in the last world that has one, of those since the last call."""
        worlds, self._recovered = self._worlds[self._recovered :], len(self._worlds)
        for world in reversed(worlds):
            if faults := world.faults():
                decision = decide(faults[0].diagnosis, self._nodes(world), self._hardware.spares)
                for node, spare in decision.replaced.items():
                    self._hardware.replace(node, spare)
                return decision
        return None

    def _nodes(self, world: World) -> dict[int, str]:
        gpus = {rank: self._hardware.usual_gpu(rank) for rank in range(world.roster.size)}
        gpus |= {rank: member.gpu for rank, member in world.roster.by_rank.items()}
        return {rank: self._hardware.node_of(gpu) for rank, gpu in gpus.items()}

    def _world_for(self, join: Join) -> World:
        """Each init_process_group makes a new world, so no verdict reaches a later test."""
        name = f"{join.world}/{join.size}"
        worlds = self._forming[name] = [
            world
            for world in self._forming[name]
            if not world.roster.is_full and not (join.reusable and world.is_given_up)
        ]
        for world in worlds:
            if join.rank not in world.roster.by_rank:
                return world
        worlds.append(World(join.size, self._root, self._hardware))
        self._worlds.append(worlds[-1])
        return worlds[-1]

    def _tell_of_exits(self, world: World) -> None:
        if (launch := world.roster.launch) and world.roster.stop_expecting(self._exits[launch]):
            world.settle()
