def test_a_stall_ends_at_the_time_limit_with_every_stack(simulate):
    run = simulate("scenarios.py", "stalls", options={"stall_timeout": 2})
    (found,) = run.diagnoses()
    assert (found.kind, found.ranks, found.location) == ("hang", (1,), "stalls.py:12")
    assert found.message == (
        "Nothing moved for 2 s, and no cause is certain: ranks 0 and 2 waiting in "
        "all_reduce(1 x float32, SUM) at stalls.py:21 (called from scenarios.py:57); "
        "rank 1 running at stalls.py:12."
    )
    lines = {c.ranks: [f.split()[0] for f in c.stack if "stalls" in f] for c in found.cohorts}
    assert lines.pop((2,)) in (["stalls.py:22"], ["stalls.py:23"])
    assert lines == {(1,): ["stalls.py:20", "stalls.py:12"], (0,): ["stalls.py:24"]}
