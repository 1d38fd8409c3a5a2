import re

import pytest

from c4 import Cohort, Diagnosis, wait_graph


def graph(*cohorts):
    return wait_graph(Diagnosis("hang", cohorts[0].ranks, None, "", cohorts))


def test_each_cohort_points_at_those_that_it_waits_for():
    assert graph(Cohort((3,), "finished"), Cohort((0, 1), "waiting", waits_for=(3,))) == (
        "flowchart LR\n"
        '  n0["rank 3<br>finished"]\n'
        "  style n0 stroke:#d1242f,stroke-width:3px\n"
        '  n1["ranks 0 and 1<br>waiting"]\n'
        "  n1 -->|waits for| n0"
    )


def test_there_is_no_graph_where_nobody_waits():
    assert graph(Cohort((0,), "using the tensor")) == ""


@pytest.mark.parametrize(
    "text",
    [
        '"] click n0 "x" ``` <img src=x> #35; %%{init}%% direction TB __init__.py',
        "".join(map(chr, range(32, 127))),
        "é ß 漢 → ٣ 😀",
        "",
    ],
)
def test_the_users_text_stays_text(text):
    _, node, _, _ = graph(Cohort((0,), text, waits_for=(0,))).split("\n")
    label = re.fullmatch(r'  n0\["rank 0<br>((?:[A-Za-z0-9, ]|#\d+;)*)"\]', node)[1]
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) == text
    assert "direction " not in label


def test_a_large_job_stays_within_mermaids_limits():
    everyone = tuple(range(300))
    drawn = graph(*(Cohort((rank,), "\U0010fffd\n😀" * 500, (), everyone) for rank in everyone))
    assert len(drawn) < 50_000
    assert drawn.count("-->") < 500
    assert "ranks 16#45;299<br>not shown" in drawn
