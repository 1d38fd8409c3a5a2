"""Timing traces: tables with a row for each operation of a rank, as CSV or Parquet."""

import csv
import importlib
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from c4 import _wording as say
from c4._records import Diagnosis
from c4.dumps._recorder import Unreadable
from c4.timing import Work, stage_loads, stragglers
from c4.timing._persistence import FEWEST_SAMPLES


class _Row(msgspec.Struct):
    rank: Annotated[int, msgspec.Meta(ge=0)]
    step: int
    duration: Annotated[float, msgspec.Meta(ge=0, le=1e18)]
    optype: str = "compute"
    stage: int = 0


_COLUMNS = _Row.__struct_fields__
_NEEDED = _COLUMNS[:3]


@dataclass
class Trace:
    work: list[Work] = field(default_factory=list)
    stages: dict[int, int] = field(default_factory=dict)  # of every rank


def from_csv(text: str) -> Trace:
    lines = list(enumerate(text.splitlines(), 1))
    for number, line in lines[:10]:  # a title may come first
        delimiter = max(",;\t", key=line.count)
        header = [cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter))]
        if set(_NEEDED) <= set(header):
            rows = csv.reader((line for _, line in lines[number:]), delimiter=delimiter)
            return _trace(_cells(header, rows, number + 1), "line")
    raise Unreadable(f"neither a dump nor a table with the columns {say.listed(list(_NEEDED))}")


def _cells(
    header: list[str], rows: Iterable[list[str]], first: int
) -> Iterator[tuple[int, dict[str, str]]]:
    for number, row in enumerate(rows, first):
        cells = [cell.strip() for cell in row]
        if not any(cells) or [cell.lower() for cell in cells] == header:  # as from `cat *.csv`
            continue
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise Unreadable(f"line {number} has {len(cells)} cells, and the header {len(header)}")
        yield number, dict(zip(header, cells, strict=False))


def from_parquet(content: bytes) -> Trace:
    try:
        parquet = importlib.import_module("pyarrow.parquet")
    except ImportError as error:
        raise Unreadable("Parquet, which needs pyarrow: pip install 'fastci[parquet]'") from error
    try:
        file = parquet.ParquetFile(io.BytesIO(content))
        table = file.read([name for name in _COLUMNS if name in file.schema_arrow.names])
    except (OSError, ValueError) as error:
        raise Unreadable(f"a damaged Parquet file ({error})") from error
    if lacking := [name for name in _NEEDED if name not in table.column_names]:
        raise Unreadable(f"a table without the column {say.listed(lacking)}")
    return _trace(enumerate(table.to_pylist(), 1), "row")


def _trace(rows: Iterable[tuple[int, Mapping[str, object]]], unit: str) -> Trace:
    trace = Trace()
    for number, cells in rows:
        try:
            row = msgspec.convert(cells, _Row, strict=False)
        except msgspec.ValidationError as error:
            raise Unreadable(f"{unit} {number}, {dict(cells)}: {error}") from error
        # Communication includes waiting for peers, so its length marks victims.
        if row.optype.lower().endswith("compute"):
            trace.work.append(Work(row.rank, row.step, row.duration))
            trace.stages[row.rank] = row.stage
    if not trace.work:
        raise Unreadable("a table with no row whose optype ends in 'compute'")
    return trace


def jobs_of(traces: Mapping[str, Trace]) -> dict[str, Trace]:
    """Files are parts of one job, named "", unless two have the same step of the same rank."""
    covered = [{row[:2] for row in trace.work} for trace in traces.values()]
    if not traces or sum(map(len, covered)) > len(set().union(*covered)):
        return dict(traces)
    work = [row for trace in traces.values() for row in trace.work]
    return {"": Trace(work, {r: s for trace in traces.values() for r, s in trace.stages.items()})}


def diagnose_trace(trace: Trace) -> tuple[Sequence[Diagnosis], list[str]]:
    steps = len({row.step for row in trace.work})
    if len(trace.stages) < 2 or steps < FEWEST_SAMPLES:
        size = f"{len(trace.stages)} and {steps}"
        raise Unreadable(f"a trace needs 2 ranks and {FEWEST_SAMPLES} steps, and this has {size}")
    loads = [f"{load:.2f}" for load in stage_loads(trace.work, trace.stages).values()]
    notes = [f"The pipeline's stages compute for {say.listed(loads)} times the median rank's time."]
    faults = stragglers(trace.work, trace.stages)
    return [fault.diagnosis for fault in faults], notes if len(loads) > 1 else []
