import pytest

from cluster_model import DeviceUse

JOB = "devices kernels gpu_only"


def test_it_behaves_as_on_a_gpu(job, scenario):
    assert job.error(scenario) is None


@pytest.mark.parametrize(
    ("session", "devices"),
    [
        ("visible_devices_are_read_until_first_use", [3]),
        ("use_is_reported_once_a_test", [0, 2, 0]),
        ("asking_about_devices_is_no_use_of_them", []),
    ],
)
def test_use_is_reported_by_the_index_in_the_cluster(job, session, devices):
    assert [use.device for use in job.of(DeviceUse, session)] == devices
