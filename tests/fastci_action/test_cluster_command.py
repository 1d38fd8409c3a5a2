import json
import signal
from xml.etree import ElementTree

import pytest

from fastci_action import cli


@pytest.fixture
def cluster(tmp_path, monkeypatch, capsys):
    """Returns the exit status, all that was printed, and the JSON."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(line):
        try:
            status = cli.main(["cluster", *line.split(), "--json", "out.json"])
        except SystemExit as error:
            status = error.code
        printed = " ".join("".join(capsys.readouterr()).split())
        return status, printed, status or json.loads((tmp_path / "out.json").read_text())

    return run


def test_size(cluster):
    prices = "--switch-price 20k --cable-price 0 --module-price 1,000.5"
    _, printed, found = cluster(f"size --gpus 16,000 --switch-ports 40 --port-speed 400 {prices}")
    assert "16,000 GPUs on 3 tiers of 40-port 400 Gb/s switches, non-blocking" in printed
    assert (found["switches"], found["bisection"]) == ([800, 800, 400], 8000 * 50)
    assert found["cost"] == 2000 * 20_000 + 96_000 * 1000.5
    found = cluster("size --gpus 400 --topology dgx-h100 --dual-port")[2]
    assert (found["switches"], found["port_rate"], found["cost"]) == ([40, 20], 25, None)


def test_routes(cluster, tmp_path):
    line = "routes --gpus 32 --switch-ports 16 --network leaf-spine --seeds 3 --plot new/load.svg"
    _, printed, found = cluster(f"{line} --cut leaf0 spine0 --slow spine1 leaf0 2")
    assert printed.startswith("Simulated")
    assert found["c4p_busbw"] == pytest.approx(6.5 * 25, rel=0.01)
    assert len(found["ecmp_busbw"]) == 3
    assert max(found["ecmp_busbw"]) <= 101
    picture = ElementTree.parse(tmp_path / "new/load.svg")
    assert len(picture.findall("{*}polyline")) == 2
    assert "C4P: peak 100%" in picture.getroot().itertext()


def test_train(cluster):
    _, printed, found = cluster("train --gpus 16 --parameters 7B --tokens 1e12 --sharded")
    assert "ForestColl, C4P" in printed
    ring, forest = (found["estimates"][name] for name in ("ring_c4p", "forestcoll_c4p"))
    assert ring["compute_s"] == pytest.approx(6 * 7e9 * 2**22 / 16 / 140e12)
    assert ring["days"] > forest["days"] > 6 * 7e9 * 1e12 / 16 / 140e12 / 86_400


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("size --gpus 1,5", "'1,5' is no number"),
        ("size --gpus 0", "no whole number"),
        ("size --gpus 20000", "hold 16,000 NICs"),
        ("size --gpus 8 --port-speed fast", "'fast', not a rate"),
        ("size --gpus 8 --port-speed 0", "speed is 0"),
        ("size --gpus 8 --cable-price 5", "also needs --switch-price and --module-price"),
        ("size --gpus 8 --topology ring", "no real switches"),
        ("size --gpus 8 --topology nowhere.xml", "is no file"),
        ("routes --gpus 16 --connections 1B", "up to 1,000"),
        ("routes --gpus 16 --jobs 2", "needs two servers"),
        ("routes --gpus 16 --cut leaf0 spine0", "no link joins 'leaf0' to 'spine0'"),
        ("routes --gpus 16 --slow b0.g0 leaf0 much", "'much' is no number"),
        ("train --gpus 8 --parameters 1B --tokens 1B --tensor 3", "cannot be divided"),
        ("train --gpus 64000 --parameters 1B --tokens 1B --batch-tokens 1B", "hold 16,000"),
    ],
)
def test_bad_input(cluster, line, message):
    status, printed, _ = cluster(line)
    assert (status, message in printed, "Traceback" in printed) == (2, True, False), printed
