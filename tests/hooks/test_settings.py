import json
import subprocess

GRAPH = {"compute": ["a", "b"], "switches": [], "links": [["a", "b", 1], ["b", "a", 1]]}
SOUND = {
    "pyproject.toml": b"\xef\xbb\xbf[tool.fastci]\r\ngpus = 4\r\n",
    "other/pyproject.toml": "[tool.ruff]\n",
    "preset/pyproject.toml": '[tool.fastci]\ntopology = "dgx-a100"\n',
    "own/pyproject.toml": '[tool.fastci]\ntopology = "../topology.json"\n',
    "topology.json": json.dumps(GRAPH),
    "topology.toml": 'server = "dgx-a100"\nservers = 2\n',
}
FAULTY = {
    "a/pyproject.toml": ("[tool.fastci]\ngpu = 4\n", "Did you mean 'gpus'?"),
    "b/pyproject.toml": ("[tool.fast-ci]\ngpus = 4\n", "Name it [tool.fastci]"),
    "c/pyproject.toml": ("[tool.fastci\n", "is not TOML"),
    "d/pyproject.toml": ('[tool.fastci]\ntopology = "gone.json"\n', "'gone.json' is no file"),
    "one-way.json": (json.dumps({**GRAPH, "links": GRAPH["links"][:1]}), "cannot be reached"),
    "design.toml": ("sevrers = 2\n", "sevrers"),
}


def check(files):
    return subprocess.run(["fastci-check-settings", *files], capture_output=True, text=True)


def test_sound_files_pass_in_silence(checkout):
    checkout.write(SOUND)
    done = check(SOUND)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_every_faulty_file_is_named_with_its_fault(checkout):
    checkout.write({name: text for name, (text, _) in FAULTY.items()})
    done = check(FAULTY)
    assert done.returncode == 2
    for line, (name, (_, fault)) in zip(done.stderr.splitlines(), FAULTY.items(), strict=True):
        assert name in line
        assert fault in line
