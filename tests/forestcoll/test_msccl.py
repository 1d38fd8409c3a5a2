"""The XML is parsed afresh, held to the runtimes' rules, and interpreted with symbolic data."""

import re
from collections import Counter, defaultdict
from fractions import Fraction
from typing import get_args
from xml.etree import ElementTree

import pytest

from forestcoll import Collective, LimitError, Topology, double_binary_tree, ring, solve, to_msccl

from .networks import boxes, document, duplex, leaf_spine, random_cycles


def numbers(element):
    return {
        name: int(text) if re.fullmatch(r"-?\d+", text) else text for name, text in element.items()
    }


def check_limits(text, steps=256, blocks=216):
    assert not re.search(r"<\?|\t|'| />", text)
    algo = ElementTree.fromstring(text)
    assert int(algo.get("nchannels")) <= 32
    for gpu in algo:
        own = [numbers(block) for block in gpu]
        assert [block["id"] for block in own] == list(range(len(own)))
        assert len(own) <= blocks
        assert len(algo) + len(list(gpu.iter())) < 4096
        for way in ("send", "recv"):
            ends = [(block["chan"], block[way]) for block in own if block[way] >= 0]
            assert len(set(ends)) == len(ends)
            assert max(Counter(channel for channel, _ in ends).values(), default=0) <= 32
            assert all(channel < int(algo.get("nchannels")) for channel, _ in ends)
        for block in gpu:
            assert [int(step.get("s")) for step in block] == list(range(len(block)))
            assert len(block) <= steps
            assert all(
                1 <= int(step.get("cnt")) <= 71 and int(step.get("depid")) < 128 for step in block
            )


class Machine:
    """A chunk holds a sorted list of (rank, input index). Sends are unbuffered."""

    def __init__(self, text):
        algo = ElementTree.fromstring(text)
        self.algo, self.sizes = numbers(algo), [numbers(gpu) for gpu in algo]
        self.blocks = {
            (rank, number): numbers(block)
            for rank, gpu in enumerate(algo)
            for number, block in enumerate(gpu)
        }
        self.steps = {key: [numbers(step) for step in algo[key[0]][key[1]]] for key in self.blocks}
        # What each finished step is known to come after: a count of steps for each block.
        self.past = {key: [] for key in self.blocks}
        self.memory, self.uses, self.sent = {}, defaultdict(list), Counter()
        for rank, sizes in enumerate(self.sizes):
            for index in range(sizes["i_chunks"]):
                self.memory[self.cell(rank, "i", index)] = [(rank, index)]

    def cell(self, rank, buffer, index):
        sizes = self.sizes[rank]
        assert 0 <= index < sizes[f"{buffer}_chunks"], "out of bounds"
        if buffer == "s" or not self.algo["inplace"]:
            return rank, buffer, index
        is_shard = sizes[f"{buffer}_chunks"] < self.algo["nchunksperloop"]
        return rank, "both", index + is_shard * rank * sizes[f"{buffer}_chunks"]

    def ready(self, key):
        """Return the block's next step and all that it comes after, unless it has to wait."""
        if (done := len(self.past[key])) == len(self.steps[key]):
            return None
        step, past = self.steps[key][done], self.past[key][-1] if done else Counter()
        if step["depid"] >= 0:
            other = key[0], step["depid"]
            if (
                len(self.past[other]) <= step["deps"]
                or not self.steps[other][step["deps"]]["hasdep"]
            ):
                return None
            past = past | self.past[other][step["deps"]]
        return step, past | Counter({key: done + 1})

    def touch(self, key, step, past, end, writes):
        cells = [
            self.cell(key[0], step[f"{end}buf"], step[f"{end}off"] + at)
            for at in range(step["cnt"])
        ]
        for cell in cells:
            for other, count, wrote in self.uses[cell]:
                assert past[other] >= count or not (writes or wrote), "a race"
            self.uses[cell].append((key, past[key], writes))
        return cells

    def read(self, key, step, past):
        return [self.memory[cell] for cell in self.touch(key, step, past, "src", False)]

    def advance(self, key, senders):
        block = self.blocks[key]
        if block["send"] >= 0 or not (own := self.ready(key)):
            return False
        step, past = own
        data = [[]] * step["cnt"]
        if step["type"] != "cpy":
            sender = senders[block["recv"], key[0], block["chan"]]
            if not (sending := self.ready(sender)):
                return False
            assert (sending[0]["type"], sending[0]["cnt"]) == ("s", step["cnt"])
            data, past = self.read(sender, *sending), past | sending[1]
            self.past[sender].append(sending[1])
            self.sent[sender[0], key[0]] += Fraction(step["cnt"], self.algo["nchunksperloop"])
        if step["type"] in ("cpy", "rrc"):
            data = [sorted(a + b) for a, b in zip(data, self.read(key, step, past), strict=True)]
        self.memory.update(zip(self.touch(key, step, past, "dst", True), data, strict=True))
        self.past[key].append(past)
        return True

    def run(self):
        senders = {
            (key[0], block["send"], block["chan"]): key for key, block in self.blocks.items()
        }
        while sum(self.advance(key, senders) for key in self.blocks):
            pass
        assert all(len(self.past[key]) == len(self.steps[key]) for key in self.blocks), "deadlock"


def interpret(text, schedule):
    (machine := Machine(text)).run()
    ranks, chunks = range(len(schedule.gpus)), machine.algo["nchunksperloop"]
    root, shard = schedule.gpus.index(schedule.phases[0].trees[0].root), chunks // len(ranks)
    for rank in [root] if schedule.collective == "reduce" else ranks:
        for index in range(machine.sizes[rank]["o_chunks"]):
            if schedule.collective == "allgather":
                expected = [divmod(index, shard)]
            elif schedule.collective == "broadcast":
                expected = [(root, index)]
            else:
                first = rank * shard if schedule.collective == "reduce-scatter" else 0
                expected = [(source, first + index) for source in ranks]
            assert machine.memory.get(machine.cell(rank, "o", index)) == expected, "a wrong result"
    planned = Counter()
    for path, share in schedule.flows.items():
        planned[schedule.gpus.index(path[0]), schedule.gpus.index(path[-1])] += share
    assert machine.sent == planned


@pytest.mark.parametrize("collective", get_args(Collective))
def test_programs_of_random_graphs_give_the_right_chunks(collective):
    for seed in range(12):
        topology = random_cycles(seed, most_gpus=5)
        topology["links"] = [[a, b, round(rate)] for a, b, rate in topology["links"]]
        schedule = solve(Topology(**topology), collective)
        check_limits(text := to_msccl(schedule, in_place=bool(seed % 2)))
        interpret(text, schedule)


def test_boxes_baselines_and_one_gpu():
    topology, small = Topology(**boxes(2)), Topology(**leaf_spine(1, 5, 1))
    for schedule in (
        solve(topology),
        ring(small, "allreduce"),
        double_binary_tree(small),
        solve(small, "reduce-scatter", gpus=["g1"]),
    ):
        check_limits(text := to_msccl(schedule, "rccl"), steps=64, blocks=64)
        interpret(text, schedule)


def test_long_blocks_and_many_peers_get_more_channels():
    triangle = Topology(
        **document("abc", duplex([("a", "b", 4999), ("a", "c", 1), ("b", "c", 4999)]))
    )
    schedule = solve(triangle, "broadcast")
    check_limits(text := to_msccl(schedule, "azure"), steps=64, blocks=64)
    assert 'nchannels="2"' in text
    interpret(text, schedule)
    check_limits(text := to_msccl(star := solve(Topology(**leaf_spine(1, 34, 1)))))
    assert 'nchannels="1"' not in text
    with pytest.raises(LimitError, match="needs 67 thread blocks on a GPU, but rccl allows 64"):
        to_msccl(star, "rccl")


def test_each_runtime_has_its_spelling():
    schedule = solve(Topology(**leaf_spine(1, 2, 1)), "reduce-scatter")
    assert 'coll="reduce_scatter" inplace="0"' in to_msccl(schedule)
    assert 'coll="reducescatter" inplace="0" outofplace="1"' in to_msccl(schedule, "azure")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('hasdep="1"', 'hasdep="0"', "deadlock"),
        ('type="rrc"', 'type="r"', "a wrong result"),
        (r'(type="rrc".*)depid="\d+"', r'\1depid="-1"', "a race"),
        (r'dstoff="\d+"', 'dstoff="4"', "out of bounds"),
    ],
)
def test_the_interpreter_notices_damage(old, new, complaint):
    schedule = solve(Topology(**leaf_spine(1, 4, 1)), "allreduce")
    with pytest.raises(AssertionError, match=complaint):
        interpret(re.sub(old, new, to_msccl(schedule)), schedule)
