"""Locates seeded hardware faults in simulated timings, and counts false alarms on healthy runs.

The job here shares nothing with the detector but its record types. It runs on servers of 8 GPUs,
16 GPUs to a leaf switch and 8 spines, with routes fixed by a hash. In each step every GPU computes,
all-gathers in a ring over NVLink, computes again, and all-reduces in a ring along its rail.
"""

import argparse
import math
import time
import zlib
from collections import Counter
from dataclasses import dataclass
from functools import cache

import numpy as np

from c4 import Operation
from c4.timing import Suspect, Timed, Transfer, diagnose_timing
from c4.timing._persistence import lasting

SIZES = (64, 128, 256, 512, 1024)
PARTS = ("gpu", "sender", "receiver", "nic", "link")
MESSAGE = 64 << 20
BYTES_PER_SECOND = {"nvlink": 200e9, "network": 25e9}


@dataclass(frozen=True)
class Injected:
    part: str
    rank: int
    link: str
    factor: float  # infinite for a hang
    step: int

    @property
    def answer(self):
        side = "non-communication" if self.part == "gpu" else "communication"
        place = (
            Suspect("link", link=self.link)
            if self.part == "link"
            else Suspect(self.part, (self.rank,))
        )
        return f"{side} {'hang' if math.isinf(self.factor) else 'slow'}", (place,)


class Job:
    def __init__(self, seed, gpus, steps, noise):
        self.seed, self.gpus, self.steps, self.noise = seed, gpus, steps, noise
        self.random = np.random.default_rng(seed)
        # No two healthy parts are quite alike.
        self.pace, self.port = self.random.uniform(0.98, 1.02, (2, gpus))
        self.fault, self.step, self.probes = None, 0, 0
        self.route = cache(self.route)

    def inject(self, part, factor):
        rank = int(self.random.integers(self.gpus))
        used = sorted(
            {link for r in range(self.gpus) for link in self.route(r, (r + 8) % self.gpus)}
        )
        link, step = self.random.choice(used), self.random.integers(self.steps // 2)
        self.fault = Injected(part, rank, str(link), factor, int(step))

    def route(self, sender, receiver):
        up, down = sender // 16, receiver // 16
        spine = zlib.crc32(f"{self.seed} {sender * 7919} {receiver}".encode()) // 7 % 8
        return () if up == down else (f"leaf{up}>spine{spine}", f"spine{spine}>leaf{down}")

    def jitter(self, count):
        """Log-normal noise, and one sample in 100 that takes up to three times as long."""
        pauses = np.where(self.random.random(count) < 0.01, self.random.uniform(1, 3, count), 1)
        return np.exp(self.random.normal(0, self.noise, count)) * pauses

    def send(self, sender, receiver, size, jitter):
        medium = "nvlink" if sender // 8 == receiver // 8 else "network"
        links, fault = self.route(sender, receiver), self.fault
        seconds = size / BYTES_PER_SECOND[medium] * float(self.port[sender] * jitter)
        seconds += 5e-6 * (1 + len(links))
        if fault and self.step >= fault.step and medium == "network":
            hit = {
                "sender": sender == fault.rank,
                "receiver": receiver == fault.rank,
                "nic": fault.rank in (sender, receiver),
                "link": fault.link in links,
            }
            seconds *= fault.factor if hit.get(fault.part) else 1
        return Transfer(sender, receiver, size, seconds, medium, links)

    def probe(self, sender, receiver, size):
        self.probes += 1
        return self.send(sender, receiver, size, self.jitter(1)[0])

    def run(self):
        servers = [tuple(range(first, first + 8)) for first in range(0, self.gpus, 8)]
        rails = [tuple(range(first, self.gpus, 8)) for first in range(8)]
        calls, transfers, clock = [], [], np.zeros(self.gpus)
        skew = self.random.uniform(-100, 100, self.gpus).tolist()
        for self.step in range(self.steps):  # noqa: B020
            load = self.random.uniform(0.9, 1.1)
            for name, rings, work in ("all_gather", servers, 0.1), ("all_reduce", rails, 0.2):
                clock += work * load * self.pace * self.jitter(self.gpus)
                if self.fault and self.fault.part == "gpu" and self.step >= self.fault.step:
                    clock[self.fault.rank] += work * load * (self.fault.factor - 1)
                jitter, ready = self.jitter(self.gpus), clock.tolist()
                for ring in rings:
                    end = max(ready[rank] for rank in ring)
                    if end < math.inf:
                        hops = zip(ring, ring[1:] + ring[:1], strict=True)
                        sent = [self.send(a, b, MESSAGE, jitter[a]) for a, b in hops]
                        transfers += sent
                        end += max(each.seconds for each in sent)
                    op = Operation(name, f"{name}{ring[0]}", ring, self.step)
                    for r in ring:
                        if ready[r] < math.inf:
                            finished = end + skew[r] if end < math.inf else None
                            calls.append(Timed(r, self.step, op, ready[r] + skew[r], finished))
                    clock[list(ring)] = end
        return calls, transfers


def faulty_job(seed, gpus, steps, noise):
    """A quarter hang, a quarter are slowed by just 1.2 times, and the rest by up to 4 times."""
    job = Job(seed, gpus, steps, noise)
    factor = [math.inf, 1.2, *1.2 * (4 / 1.2) ** job.random.random(2)][job.random.integers(4)]
    job.inject(PARTS[job.random.integers(len(PARTS))], float(factor))
    return job


def findings(job, probes=True):
    faults = diagnose_timing(*job.run(), probe=job.probe if probes else None)
    return [(fault.syndrome, fault.suspects) for fault in faults]


def alarms_on_bare_series(job):
    """The rule for slowness alone, on a healthy job's times. That is quick enough for many runs."""
    times = job.jitter(4 * job.gpus * job.steps).reshape(4, job.gpus, job.steps)
    work = (0.1 * times[0] + 0.2 * times[1]) * job.pace[:, None]
    sent = np.concatenate(times[2:] * job.port[:, None])
    return any(lasting(list(np.log(each / np.median(each, axis=0)))) for each in (work, sent))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--healthy", type=int, default=3000)
    parser.add_argument("--bare", type=int, default=0, help="healthy runs of times alone")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--noise", type=float, default=0.05, help="sigma of the log of each time")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--gpus", type=int, nargs="+", default=SIZES)
    parser.add_argument("--no-probes", action="store_true")
    given = parser.parse_args()
    started, tried, exact, listed, probes = time.process_time(), Counter(), Counter(), 0, 0

    def settings(seed):
        return seed, given.gpus[seed % len(given.gpus)], given.steps, given.noise

    for seed in range(given.seed, given.seed + given.faults):
        job = faulty_job(*settings(seed))
        found, (syndrome, (place,)) = findings(job, not given.no_probes), job.fault.answer
        tried[syndrome, place.part] += 1
        exact[syndrome, place.part] += found == [job.fault.answer]
        listed += any(place in suspects for _, suspects in found)
        probes += job.probes
        if found != [job.fault.answer] and not given.no_probes:
            print(f"seed {seed}: {job.fault} gave {found}")
    for kind in sorted(tried):
        print(f"{', '.join(kind)}: {exact[kind]} of {tried[kind]}")
    print(f"Simulated. Exact: {exact.total()} of {given.faults}; among the suspects: {listed}")
    healthy = range(seed := given.seed + given.faults, seed + given.healthy)
    alarms = [seed for seed in healthy if findings(Job(*settings(seed)))]
    print(f"False alarms: {len(alarms)} of {given.healthy} {alarms}")
    bare = range(healthy.stop, healthy.stop + given.bare)
    raised = sum(alarms_on_bare_series(Job(*settings(seed))) for seed in bare)
    print(f"False alarms on times alone: {raised} of {given.bare}")
    print(f"{probes} probe messages, {time.process_time() - started:.0f} CPU seconds")


if __name__ == "__main__":
    main()
