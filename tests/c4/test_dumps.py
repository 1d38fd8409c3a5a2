import json
import os
import pickle
import random
import runpy
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest

from c4 import wait_graph
from c4.dumps import Unreadable, diagnose_folder, dump_environment, request_dumps

JOBS = Path(__file__).with_name("gloo_jobs.py")


def verdicts(folder):
    return [(found.kind, found.ranks) for found in diagnose_folder(folder).diagnoses]


@pytest.fixture(scope="module")
def gloo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    variables = {"TORCH_FR_BUFFER_SIZE": "20", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run(
        [sys.executable, JOBS, folder], env=os.environ | variables, check=True, timeout=120
    )
    return folder


@pytest.mark.parametrize("scenario", ["healthy", "wrapped", "second_world"])
@pytest.mark.parametrize("kind", ["pickle", "json"])
def test_healthy_gloo_jobs(gloo, scenario, kind):
    findings = diagnose_folder(gloo / scenario / kind)
    assert (findings.diagnoses, findings.ranks_read, len(findings.notes)) == ([], 3, 1)


@pytest.mark.parametrize(
    ("scenario", "verdict"),
    [
        ("skips", ("hang", (1,))),
        ("times_out", ("hang", (2,))),
        ("differs", ("mismatch", (2,))),
        ("crosses", ("deadlock", (0, 1))),
    ],
)
def test_faulty_gloo_jobs(gloo, scenario, verdict):
    assert verdicts(gloo / scenario / "json") == [verdict]
    (found,) = diagnose_folder(gloo / scenario / "pickle", JOBS.parent).diagnoses
    lines = JOBS.read_text().splitlines()
    line = next(n for n, text in enumerate(lines, 1) if text.endswith(f"# {scenario}"))
    assert (found.kind, found.ranks, found.location) == (*verdict, f"gloo_jobs.py:{line}")
    assert set(found.cohorts[0].ranks) <= set(found.ranks)
    assert all(each.stack[-1].endswith(f" in {scenario}") for each in found.cohorts)
    assert ("waits for" in wait_graph(found)) == (found.kind != "mismatch")


class Recorder:
    """Writes entries as ProcessGroupNCCL does, for one rank."""

    def __init__(self, rank, groups):
        self.groups = {name: members for name, members in groups.items() if rank in members}
        self.entries, self.status, self.counts = [], {}, Counter()

    def call(self, title, group="0", done=False, size=8):
        self.counts[group, " " in title] += 1
        self._record(title, group, done, size)
        self._enqueue(group, " " in title, done)
        return self

    def batch(self, *titles, group="0", done=False):
        self.counts[group, True] += 1
        for title in titles:
            self._record(title, group, False, 8)
        self._record("coalesced", group, done, 0)
        self._enqueue(group, True, done)
        return self

    def _enqueue(self, group, p2p, done):
        status = self.status.setdefault(
            str(list(self.groups).index(group)), {"last_completed_collective": -1}
        )
        status["last_enqueued_collective"] = self.counts[group, p2p]
        if done:
            status["last_completed_collective"] = self.counts[group, p2p]

    def _record(self, title, group, done, size):
        self.entries.append(
            {
                "record_id": len(self.entries),
                "pg_id": list(self.groups).index(group),
                "process_group": (group, "undefined"),
                "collective_seq_id": self.counts[group, False],
                "p2p_seq_id": self.counts[group, True],
                "profiling_name": f"nccl:{title}",
                "is_p2p": " " in title,
                "input_sizes": [[size]],
                "input_dtypes": ["Float"],
                "state": "completed" if done else "scheduled",
                "retired": done,
            }
        )

    def dump(self, keep=2000, only_active=False):
        used = {entry["process_group"][0] for entry in self.entries}
        return {
            "version": "2.10",
            "pg_config": {name: {"ranks": str(self.groups[name])} for name in used},
            "pg_status": self.status,
            "entries": [e for e in self.entries[-keep:] if not (only_active and e["retired"])],
        }


def job(count, **groups):
    groups = {"0": list(range(count)), **{name[1:]: ranks for name, ranks in groups.items()}}
    return [Recorder(rank, groups).call("all_reduce", done=True) for rank in range(count)]


def save(folder, ranks, lost=(), **options):
    folder.mkdir(exist_ok=True)
    for number, rank in enumerate(ranks):
        if number not in lost:
            (folder / f"trace_{number}").write_bytes(pickle.dumps(rank.dump(**options)))
    return folder


@pytest.fixture(params=[False, True], ids=["whole", "only active"])
def judge(request, tmp_path):
    return lambda ranks, **more: verdicts(save(tmp_path, ranks, only_active=request.param, **more))


@pytest.mark.parametrize("run_ahead", [False, True])
def test_a_ring_that_receives_first_is_a_deadlock(judge, run_ahead):
    ranks = job(5, g1=[1, 2, 4])
    for index, rank in enumerate([1, 2, 4]):
        ranks[rank].call(f"recv {index}<-{(index - 1) % 3}", "1")
        if run_ahead:
            ranks[rank].call(f"send {index}->{(index + 1) % 3}", "1")
    assert judge(ranks) == [("deadlock", (1, 2, 4))]


def test_groups_in_crossed_order_are_a_deadlock_though_hosts_ran_ahead(judge):
    ranks = job(3, g1=[0, 1], g2=[0, 1])
    ranks[0].call("all_reduce", "1").call("all_reduce", "2")
    ranks[1].call("all_reduce", "2").call("all_reduce", "1")
    ranks[2].call("all_reduce")
    assert judge(ranks) == [("deadlock", (0, 1))]


def test_a_pipeline_leads_to_the_stage_that_never_sends(judge):
    ranks = job(3)
    ranks[2].call("recv 2<-1")
    ranks[1].batch("recv 1<-0")
    assert judge(ranks) == [("hang", (0,))]


def test_a_stalled_batch_does_not_wait_for_the_peer_that_did_its_part(tmp_path):
    ranks = job(4)
    ranks[1].batch("send 1->2", "recv 1<-3", "recv 1<-0")
    ranks[2].batch("recv 2<-1", done=True)
    ranks[3].batch("send 3->1", done=True)
    assert verdicts(save(tmp_path, ranks)) == [("hang", (0,))]


def test_finished_batches_are_not_waits(judge):
    ranks = job(3)
    for _ in range(2):
        for rank in range(3):
            sends = f"send {rank}->{(rank + 1) % 3}", f"recv {rank}<-{(rank - 1) % 3}"
            ranks[rank].batch(*sends, done=True)
    assert judge(ranks) == []


def test_a_transfer_of_another_size_is_a_mismatch(judge):
    first, second = job(2)
    assert judge([first.call("send 0->1"), second.call("recv 1<-0", size=4)]) == [
        ("mismatch", (0, 1))
    ]


def test_a_mismatch_explains_those_who_wait_behind_it(judge):
    ranks = job(5, g1=[0, 1, 2])
    for rank in range(3):
        ranks[rank].call("_all_gather_base", "1", size=8 + (rank == 1))
    ranks[3].call("all_reduce"), ranks[4].call("all_reduce")
    assert judge(ranks) == [("mismatch", (1,))]


def test_members_that_differ_are_a_mismatch_unless_the_groups_are_apart(judge):
    halves = [job(4, g1=[0, 1] if rank < 2 else [2, 3])[rank] for rank in range(4)]
    assert judge([r.call("all_reduce", "1", True, n // 2) for n, r in enumerate(halves)]) == []
    ranks = [job(4, g1=[0, 1, 2, 3] if rank < 3 else [0, 3])[rank] for rank in range(4)]
    assert judge([rank.call("all_reduce", "1") for rank in ranks]) == [("mismatch", (3,))]


def test_a_dead_gpu_is_blamed_though_its_host_kept_up(judge):
    ranks = job(3)
    for number, rank in enumerate(ranks):
        rank.call("all_reduce", done=number != 1).call("all_reduce")
    assert judge(ranks) == [("hang", (1,))]


def test_when_all_have_entered_nobody_is_singled_out(judge):
    assert judge([rank.call("all_reduce") for rank in job(3)]) == [("hang", (0, 1, 2))]


def test_a_rank_without_a_dump_is_blamed_when_nothing_else_explains_the_stall(judge):
    ranks = job(4, g1=[0, 1])
    ranks[0].call("all_reduce", "1"), ranks[2].call("all_reduce"), ranks[3].call("all_reduce")
    assert judge(ranks, lost=[1]) == [("hang", (1,))]


@pytest.mark.parametrize(("age", "expected"), [(0.001, []), (5, [("hang", (0, 1))])])
def test_gloo_has_a_moment_to_retire_its_last_entry(tmp_path, age, expected):
    ranks = [rank.call("all_reduce") for rank in job(2)]
    for rank in ranks:
        rank.entries[-1].update(profiling_name="gloo:all_reduce", time_created_ns=10**9)
    for path in save(tmp_path, ranks).iterdir():
        os.utime(path, (1 + age, 1 + age))
    assert verdicts(tmp_path) == expected


def test_dumps_from_different_moments_are_no_fault(tmp_path):
    first, second = job(2)
    findings = diagnose_folder(save(tmp_path, [first.call("all_reduce", done=True), second]))
    assert not findings.diagnoses
    assert findings.notes[0].startswith("Rank 1 had not finished")


@pytest.mark.parametrize("seed", range(60))
def test_a_stuck_rank_is_found_whatever_is_wrapped_lost_or_run_ahead(tmp_path, seed):
    rng = random.Random(seed)
    rows = {f"g{1 + n}": list(range(4 * n, 4 * n + 4)) for n in range(3)}
    columns = {f"g{4 + n}": list(range(n, 12, 4)) for n in range(4)}
    ranks, culprit, ahead = job(12, **rows, **columns), rng.randrange(12), rng.randint(1, 4)
    layers = [rows, columns, {"g0": list(range(12))}]
    stops_at, unfinished = rng.randrange(20), Counter()
    for position, layer in enumerate([*rng.choices(layers, k=25), layers[2]]):
        for name, members in layer.items():
            stalled = any(unfinished[r] or (r == culprit and position >= stops_at) for r in members)
            for rank in members:
                if unfinished[rank] < ahead and (rank != culprit or position < stops_at):
                    ranks[rank].call("all_reduce", name[1:], done=not stalled, size=position)
                    unfinished[rank] += stalled
    lost = rng.sample(sorted(set(range(12)) - {culprit}), rng.randrange(2))
    save(tmp_path, ranks, lost, keep=rng.choice([4, 8, 2000]), only_active=rng.random() < 0.5)
    assert verdicts(tmp_path) == [("hang", (culprit,))]


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def stalled(folder):
    ranks = job(4)
    for rank in 0, 1, 3:
        ranks[rank].call("all_reduce")
    return save(folder, ranks)


def test_bad_files_are_named_and_skipped_and_run_nothing(tmp_path):
    folder, mark = stalled(tmp_path / "dumps"), tmp_path / "ran"
    whole = (folder / "trace_3").read_bytes()
    bad = [b"", whole[:50], b"\xff\x00", b"{", b'{"a": 1}', b"[" * 9999, pickle.dumps([1])]
    bad += [pickle.dumps(Payload(mark), protocol) for protocol in (0, 2, 5)]
    bad += [whole.replace(b"2.10", b"3.10")]
    for content in bad:
        (folder / "trace_3").write_bytes(content)
        findings = diagnose_folder(folder)
        assert ([each.file for each in findings.skipped], findings.missing_ranks) == (
            ["trace_3"],
            [3],
        )
        assert findings.diagnoses[0].message == (
            "Rank 2 never reached the all_reduce (collective 2 of group 0), where ranks 0 and 1 "
            "wait. This rests on 3 of 4 ranks: rank 3 left no readable dump."
        )
    assert not mark.exists()


def test_damage_anywhere_in_a_dump_is_survived(tmp_path):
    rng, path = random.Random(0), stalled(tmp_path) / "trace_3"
    whole = json.dumps(pickle.loads(path.read_bytes())).encode()
    for _ in range(200):
        at = rng.randrange(len(whole))
        path.write_bytes(whole[:at] + rng.choice([b"", b"0", b"9", b"-", b'"']) + whole[at + 1 :])
        assert diagnose_folder(tmp_path).diagnoses


def test_nothing_to_go_on_is_an_error(tmp_path):
    with pytest.raises(Unreadable, match="no dump or trace"):
        diagnose_folder(tmp_path)
    with pytest.raises(Unreadable, match="no folder"):
        diagnose_folder(tmp_path / "absent")
    with pytest.raises(Unreadable, match="TORCH_FR_BUFFER_SIZE"):
        diagnose_folder(save(tmp_path / "off", [Recorder(0, {})]))
    stalled(tmp_path / "on")
    with pytest.raises(Unreadable, match="both of rank 0"):
        diagnose_folder(tmp_path)


def test_dumps_are_requested_from_the_ranks_that_live(tmp_path):
    variables = dump_environment(tmp_path / "new")
    pipes = [f"{variables['TORCH_NCCL_DEBUG_INFO_PIPE_FILE']}{rank}.pipe" for rank in range(2)]
    for pipe in pipes:
        os.mkfifo(pipe)
    with open(pipes[0], "r+b", buffering=0) as reader:
        dump = Path(f"{variables['TORCH_FR_DUMP_TEMP_FILE']}0")
        content = pickle.dumps(job(2)[0].dump())
        rank = threading.Thread(target=lambda: reader.read(1) and dump.write_bytes(content))
        rank.daemon = True
        rank.start()
        assert request_dumps(tmp_path / "new") == 1
        assert request_dumps(tmp_path / "new", seconds=0) == 0
    findings = diagnose_folder(tmp_path / "new")
    assert (findings.missing_ranks, findings.skipped) == ([1], [])


def test_a_folder_large_enough_to_be_read_in_parallel(tmp_path):
    runpy.run_path(str(JOBS.parents[2] / "benchmarks/dumps.py"))["write"](tmp_path, 512, 6, 77)
    (tmp_path / "rank_500").write_bytes(b"")
    findings = diagnose_folder(tmp_path)
    assert [(each.ranks, each.location) for each in findings.diagnoses] == [
        ((77,), "/job/train.py:10")
    ]
    assert (findings.ranks_read, findings.missing_ranks) == (511, [500])
