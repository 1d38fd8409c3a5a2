import pytest

from cluster_model.fabric import Ecmp
from cluster_model.topology import Design
from cluster_model.training import Training, Workload

CLOS = Design(network="clos")


def test_gpt3_takes_what_its_arithmetic_says():
    work = Workload(1024, 175e9, 300e9, tensor=8, pipeline=8)
    found = Training(CLOS, work).estimate("ring")
    assert (work.depth, work.data, work.micro_batches) == (96, 16, 128)
    assert found.days * found.compute_s / found.step_s == pytest.approx(25.4, abs=0.05)
    # Rings of 16 over one NIC each, and of 8 over NVLink.
    gradients, activations = 2 * 175e9 / 64, 2 * 2048 * 12_325
    assert found.data_s == pytest.approx(2 * 15 / 16 * gradients / 25e9, rel=0.01)
    each = 2 * 7 / 8 * activations / 300e9 + 56e-6
    assert found.tensor_s == pytest.approx(4 * 12 * 128 * each, rel=0.01)
    busy = found.compute_s + found.tensor_s + found.pipeline_s
    assert found.step_s == pytest.approx(busy * (1 + 7 / 128) + found.data_s)
    between_stages = 2 * 128 * 16 * 7 * activations
    assert found.east_west_bytes == pytest.approx(1024 * 15 / 8 * gradients + between_stages, 0.01)


def test_sharding_moves_half_as_much_again_and_overlap_hides_it():
    def data_s(**settings):
        work = Workload(16, 70e9, 1e12, batch_tokens=2**17, **settings)
        return Training(CLOS, work).estimate("ring").data_s

    assert data_s(sharded=True) == pytest.approx(1.5 * data_s(), rel=0.01)
    assert data_s(sharded=True, overlap=1) == 0


def test_forestcoll_and_c4p_each_help():
    design = Design(network="leaf-spine", switch_ports=16)
    training = Training(design, Workload(16, 7e9, 1e12, sharded=True))
    ring = training.estimate("ring").data_s
    assert ring / training.estimate().data_s == pytest.approx(346.7 / 213.3, rel=0.03)
    assert training.estimate("ring", Ecmp()).data_s > 1.9 * ring


def test_stages_within_one_server_send_nothing_over_the_network():
    found = Training(CLOS, Workload(8, 1e9, 1e10, tensor=2, pipeline=2)).estimate()
    assert found.east_west_bytes == 0 < min(found.tensor_s, found.pipeline_s, found.data_s)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor": 3}, "16 GPUs cannot be divided"),
        ({"tflops": 0}, "tflops is 0"),
        ({"overlap": 50}, "overlap is 50"),
        ({"batch_tokens": 4096}, "each of 16 replicas"),
        ({"pipeline": 8, "layers": 4}, "4 layers cannot fill 8"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Workload(16, 7e9, 1e12, **settings)
