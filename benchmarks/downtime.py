"""Simulated downtime of one job on all the servers of a fault trace, with and without C4D."""

import argparse
from dataclasses import replace
from pathlib import Path

from c4.downtime import Response, best_interval, read_outages, replay

MINUTE, HOUR = 60, 3600
# All are assumptions, but for the 10 minutes, which are torch's default time-out for NCCL.
MANUAL = Response(
    detection=10 * MINUTE,
    diagnosis=2 * HOUR,
    restart=10 * MINUTE,
    checkpoint_interval=2 * HOUR,
    checkpoint_cost=MINUTE,
)
C4D = replace(MANUAL, detection=30, diagnosis=2 * MINUTE)
PARTS = ("detection", "diagnosis", "lost_work", "restart")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds InfiniteHBD's fault_trace.json")
    text = (parser.parse_args().folder / "fault_trace.json").read_text(encoding="utf-8-sig")
    outages, seconds = read_outages(text)
    faults = [each.seconds for each in outages]
    interval = best_interval(MANUAL.checkpoint_cost, seconds / len(set(faults)))
    print(f"{len(faults)} faults at {len(set(faults))} instants in {seconds / 24 / HOUR:.0f} days")
    print(f"Manual: {MANUAL}\nC4D: {C4D}\nThe best interval is {interval / MINUTE:.0f} minutes")

    def show(title, response, faults=faults):
        result = replay(faults, seconds, response)
        parts = ", ".join(f"{part} {getattr(result, part) / seconds:.2%}" for part in PARTS)
        print(
            f"{title}: {result.stops} stops; {parts}; in all {result.error_overhead:.2%}; "
            f"checkpoints {result.checkpoints / seconds:.2%}; useful {result.useful / seconds:.2%}"
        )

    show("Manual", MANUAL)
    show("C4D", C4D)
    untested = [each.seconds for each in outages if each.cause != "Stress Test Failure"]
    for name, response in ("Manual", MANUAL), ("C4D", C4D):
        show(f"{name}, best interval", replace(response, checkpoint_interval=interval))
        show(f"{name}, without faults of stress tests", response, untested)
    for hours in 0.5, 8:
        show(f"Manual, diagnosis in {hours} h", replace(MANUAL, diagnosis=hours * HOUR))
    show(
        "C4D, free checkpoints each 10 min",
        replace(C4D, checkpoint_interval=600, checkpoint_cost=0),
    )


if __name__ == "__main__":
    main()
