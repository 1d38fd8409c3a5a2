import random
import sys

import pytest

from c4.dumps import Unreadable, diagnose_folder

HEADER = ["rank", "step", "stage", "optype", "duration"]


def rows(slow=2):
    """The slow rank's peers spend longest in communication."""
    rng = random.Random(0)
    return [
        [rank, step, rank // 4, optype, seconds * rng.uniform(0.97, 1.03)]
        for step in range(0, 100, 10)
        for rank in range(8)
        for optype, seconds in [
            ("forward-compute", 1.5 if rank == slow else 1),
            ("all-reduce", 0.1 if rank == slow else 9),
        ]
    ]


def text(table, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in [HEADER, *table])


def blamed(folder):
    return [(found.kind, found.ranks) for found in diagnose_folder(folder).diagnoses]


@pytest.mark.parametrize(
    "saved",
    [
        text(rows()),
        "\ufeff" + text(rows(), ";").replace("\n", "\r\n").upper(),
        "Run 7\n\n" + text(rows(), "\t") + "\t\t\n",
        text(rows()[:80], ", ") + text(rows()[80:], ", "),
    ],
    ids=["plain", "spreadsheet", "titled", "joined"],
)
def test_a_table_gives_the_same_straggler_however_it_was_saved(tmp_path, saved):
    (tmp_path / "trace.csv").write_bytes(saved.encode())
    assert blamed(tmp_path) == blamed(tmp_path / "trace.csv") == [("slow", (2,))]


def test_files_are_one_job_unless_they_overlap(tmp_path):
    for rank in range(8):
        (tmp_path / f"{rank}.csv").write_text(text([row for row in rows() if row[0] == rank]))
    (tmp_path / "7.csv").write_text(text([[7, 0, 1, "compute", "1.5 s"]]))
    findings = diagnose_folder(tmp_path)
    assert findings.diagnoses[0].message.endswith("rests on the 7 ranks that could be read.")
    assert "line 2" in findings.skipped[0].reason
    (tmp_path / "7.csv").write_text(text(rows(slow=5)))
    (found,) = diagnose_folder(tmp_path).diagnoses
    assert found.message.startswith("7.csv: Rank 5 computes for 1.5")


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (rows()[:32], "needs 2 ranks and 3 steps"),
        (rows()[1::2], "no row whose optype"),
        ([[0, 0, 0, "compute", "nan"]], "line 2"),
        ([[0, 0, 0, "compute", "1,5"]], "line 2 has 6 cells"),
    ],
)
def test_a_trace_that_cannot_show_a_fault_is_never_healthy(tmp_path, table, cause):
    (tmp_path / "trace.csv").write_text(text(table))
    with pytest.raises(Unreadable, match=cause):
        diagnose_folder(tmp_path)


def test_parquet(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path = tmp_path / "trace.parquet"
    parquet.write_table(pyarrow.table(list(map(list, zip(*rows(), strict=True))), HEADER), path)
    assert blamed(tmp_path) == [("slow", (2,))]
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(Unreadable, match="damaged Parquet"):
        diagnose_folder(tmp_path)


def test_parquet_without_pyarrow_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    (tmp_path / "trace.parquet").write_bytes(b"PAR1")
    with pytest.raises(Unreadable, match=r"fastci\[parquet\]"):
        diagnose_folder(tmp_path)
