import json
import random
from dataclasses import astuple, replace

import pytest

from c4.downtime import Downtime, Outage, Response, best_interval, read_outages, replay

RESPONSE = Response(detection=5, diagnosis=20, restart=10, checkpoint_interval=9, checkpoint_cost=1)


def test_faults_merge_before_the_restart_and_repeat_it_after():
    # Stops at 34, with 34 and 50 merged; restarts from 59; stops at 63; runs again from 98.
    result = replay([63, 34, 34, 50], 120, RESPONSE)
    assert result == Downtime(
        stops=2, useful=47, checkpoints=5, detection=10, diagnosis=40, lost_work=4, restart=14
    )
    assert result.error_overhead == pytest.approx(68 / 120)


@pytest.mark.parametrize("seed", range(20))
def test_every_second_is_booked_once(seed):
    rng = random.Random(seed)
    result = replay([rng.uniform(0, 600) for _ in range(seed)], 500, RESPONSE)
    assert sum(astuple(result)[1:]) == pytest.approx(500)
    assert min(astuple(result)) >= -1e-9


def test_rare_faults_lose_half_an_interval_and_the_best_interval_is_best():
    rng = random.Random(0)
    faults, best = [rng.uniform(0, 1e8) for _ in range(2000)], best_interval(1, 5e4)
    shorter, middle, longer = (
        replay(faults, 1e8, replace(RESPONSE, checkpoint_interval=best * n)) for n in (0.5, 1, 2)
    )
    assert middle.lost_work / middle.stops == pytest.approx(best / 2, rel=0.05)
    assert middle.useful > max(shorter.useful, longer.useful)


def test_a_node_that_is_down_does_not_fail_again():
    events = [(1, "start"), (2, "start"), (3, "end"), (4, "end"), (5, "start"), (5, "end")]
    trace = [{"node_id": "a", "event_time": t, "event_type": f"fault_{e}"} for t, e in events]
    assert read_outages(json.dumps(trace)) == ([Outage(86_400, "a"), Outage(432_000, "a")], 432_000)


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="node_id"):
        read_outages("[{}]")
    with pytest.raises(ValueError, match="interval not 0"):
        replace(RESPONSE, checkpoint_interval=0)
    with pytest.raises(ValueError, match="above 0"):
        replay([], 0, RESPONSE)
