from pathlib import Path

import pytest

from cluster_model import Finding, StandInUse, declared_libraries

JOB = "graphs triton_kernels stand_ins"
FAULTY = {"a_store_is_out_of_bounds": "out-of-bounds", "a_kernel_races_with_another_stream": "race"}


def test_it_behaves_as_on_a_gpu(job, scenario):
    assert job.error(scenario) is None
    kinds = [each.diagnosis.kind for each in job.of(Finding, scenario) if not each.needs_base]
    assert kinds == [FAULTY[scenario]] if scenario in FAULTY else not kinds


def test_an_access_out_of_bounds_is_found_at_the_kernels_line(job):
    (found,) = (each.diagnosis for each in job.of(Finding, "a_store_is_out_of_bounds"))
    file, line = found.location.split(":")
    source = (Path(__file__).parent / "jobs" / file).read_text().splitlines()
    assert source[int(line) - 1].endswith("# out of bounds")
    assert "program (1, 0, 0) stored 4 elements" in found.message
    assert "element 12 of the 12 in the memory of target" in found.message


def test_each_stand_in_that_was_called_is_named_once(job):
    uses = job.of(StandInUse, "packed_sequences_do_not_see_each_other")
    assert [each.library for each in uses] == ["flash-attn", "transformer-engine"]


@pytest.mark.parametrize(
    ("file", "text", "libraries"),
    [
        (
            "requirements-gpu.txt",
            "\ufeffFlash_Attn>=2.1\r\n# apex\r\napexcharts\r\n",
            ["flash-attn"],
        ),
        ("requirements/a/b.in", "git+https://example.invalid/NVIDIA/apex@master", ["apex"]),
        (
            "pyproject.toml",
            '[project.optional-dependencies]\na = ["transformer-engine[pytorch]"]',
            ["transformer-engine"],
        ),
        ("pyproject.toml", '[tool.poetry.dependencies]\nflash-attn = "^2"', ["flash-attn"]),
        ("pyproject.toml", '[tool.mypy]\nmodule = ["apex"]', []),
        ("pyproject.toml", "apex = [", []),
        ("setup.py", 'setup(name="apex", install_requires=["flash-attn"])', ["flash-attn"]),
    ],
)
def test_what_a_project_lists_is_what_it_asks_for(tmp_path, file, text, libraries):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(text)
    assert declared_libraries(tmp_path) == libraries
