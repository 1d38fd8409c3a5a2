import json

from cluster_model import Collective
from cluster_model.fabric import Fabric
from cluster_model.topology import dgx_a100

JOB = "collectives"


def test_values_match_one_process(job, scenario):
    assert job.error(scenario) is None
    assert job.diagnoses(scenario) == []


def test_the_whole_buffer_is_counted_and_timed_on_the_fabric(job):
    fabric = Fabric(dgx_a100(1))
    sizes = {"all_gather": 8 << 20, "reduce_scatter": 8 << 20, "all_reduce": 4 << 20}
    assert [(c.operation, c.bytes, c.simulated_s) for c in job.of(Collective, "large_buffers")] == [
        (operation, size, fabric.seconds(operation, [0, 1], size))
        for operation, size in sizes.items()
    ]


def test_along_trees_the_values_are_the_same_and_only_neighbours_talk(simulate, tmp_path):
    neighbours = {(0, 1), (1, 0), (1, 2), (2, 1)}
    links = [[f"g{a}", f"g{b}", 10] for a, b in neighbours]
    line = tmp_path / "line.json"
    line.write_text(json.dumps({"compute": ["g0", "g1", "g2"], "switches": [], "links": links}))
    run = simulate("scenarios.py", "trees", gpus=3, options={"topology": str(line), "trees": True})
    errors = json.loads(run.output.rpartition("errors: ")[2].splitlines()[0])
    assert [name for name, error in errors.items() if error] == ["sizes_differ"], errors
    assert [(d.kind, d.ranks) for d in run.diagnoses()] == [("mismatch", (0,))]
    assert len(run.of(Collective, "large_buffers")) == 3
    assert run.tree_traffic.keys() == neighbours
