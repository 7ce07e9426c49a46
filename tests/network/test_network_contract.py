"""What nnU-Net expects of a network, for every trainer and every kind of plan."""

import copy
import itertools
import socket

import pytest
import torch
from nnunetv2.run.load_pretrained_weights import load_pretrained_weights
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from torch import distributed
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

from nnunet_mmmsca.network.gaf import GAF
from nnunet_mmmsca.network.msca import MSCA
from nnunet_mmmsca.training import trainers
from nnunet_mmmsca.training.names import RIVALS

from helpers import architecture

ANISOTROPIC = {"kernel_sizes": [[1, 3, 3], [1, 3, 3], [3, 3, 3]], "strides": [[1, 1, 1], [1, 2, 2], [2, 2, 2]]}
KINDS = {  # The architecture, the input channels, and the shape of each output.
    "3d": (architecture(), 4, [(8, 12, 16), (4, 6, 8)]),
    "2d": (architecture(axes=2), 4, [(20, 12), (10, 6)]),
    "anisotropic": (architecture(**ANISOTROPIC), 2, [(4, 16, 16), (4, 8, 8)]),
    "residual": (architecture(residual=True), 4, [(8, 8, 8), (4, 4, 4)]),
    "residual, 3 channels": (architecture(axes=2, residual=True), 3, [(8, 8), (4, 4)]),
    "1 channel": (architecture(), 1, [(8, 8, 8), (4, 4, 4)]),
    "more channels than features": (architecture(n_conv_per_stage=1), 11, [(8, 8, 8), (4, 4, 4)]),
    "batch norm": (architecture(norm_op="torch.nn.BatchNorm3d"), 4, [(8, 8, 8), (4, 4, 4)]),
}
U_NETS = [name for name in trainers.__all__ if name not in (*RIVALS, "MMSCATrainer_paper")]
every_network = pytest.mark.parametrize(("trainer", "kind"), list(itertools.product(U_NETS, KINDS)))


def build(trainer, plans, channels, *, heads=3, deep_supervision=True):
    configuration = ConfigurationManager({"architecture": plans})
    return getattr(trainers, trainer).build_network_architecture(None, configuration, channels, heads, deep_supervision)


def example(trainer, kind, **options):
    plans, channels, shapes = KINDS[kind]
    return build(trainer, plans, channels, **options), torch.randn(2, channels, *shapes[0])


def loss_of(outputs):
    return sum(output.float().square().mean() for output in outputs)


@every_network
def test_outputs_go_largest_first_and_the_switch_leaves_the_largest(trainer, kind):
    network, image = example(trainer, kind)
    outputs = network(image)
    assert [output.shape for output in outputs] == [(2, 3, *shape) for shape in KINDS[kind][2]]
    network.decoder.deep_supervision = False
    torch.testing.assert_close(network(image), outputs[0])


@every_network
def test_the_predictors_network_loads_the_weights_strictly(trainer, kind):
    trained, image = example(trainer, kind)
    predicting, _ = example(trainer, kind, deep_supervision=False)
    predicting.load_state_dict(trained.state_dict())
    torch.testing.assert_close(predicting(image), trained(image)[0])


@every_network
def test_the_network_runs_under_autocast_and_every_parameter_gets_a_gradient(trainer, kind):
    network, image = example(trainer, kind)
    with torch.autocast("cpu", torch.bfloat16):
        assert loss_of(network(image)).isfinite()
    loss_of(network(image)).backward()  # In float32: these maps are too thin for oneDNN's bfloat16 gradients.
    assert [name for name, p in network.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []


@every_network
def test_pretrained_weights_load_into_a_network_with_other_labels(trainer, kind, tmp_path):
    (source, image), (target, _) = example(trainer, kind), example(trainer, kind, heads=5)
    torch.save({"network_weights": source.state_dict()}, tmp_path / "weights")
    load_pretrained_weights(target, tmp_path / "weights")
    torch.testing.assert_close(target.encoder(image), source.encoder(image))


def _step_every_network_under_ddp(rank, rendezvous):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    torch.manual_seed(rank)
    for trainer, kind in itertools.product(U_NETS, KINDS):
        network, image = example(trainer, kind)
        parallel = torch.nn.parallel.DistributedDataParallel(network)
        before = copy.deepcopy(list(network.parameters()))
        optimiser = torch.optim.SGD(network.parameters(), 0.1)
        for _ in range(2):  # DDP notices an unused parameter in the second step.
            optimiser.zero_grad()
            loss_of(parallel(image)).backward()
            optimiser.step()
        weights = torch.nn.utils.parameters_to_vector(network.parameters()).detach()
        both = [torch.empty_like(weights) for _ in range(2)]
        distributed.all_gather(both, weights)
        assert torch.equal(*both), (trainer, kind)
        assert not torch.equal(weights, torch.nn.utils.parameters_to_vector(before)), (trainer, kind)
    distributed.destroy_process_group()


def test_two_processes_stay_in_step_under_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # Loopback.
    torch.multiprocessing.spawn(_step_every_network_under_ddp, ((tmp_path / "rendezvous").as_uri(),), nprocs=2)


@pytest.mark.parametrize(
    ("trainer", "counts"),
    [
        ("MMSCATrainer", [2, 2]),
        ("MMSCATrainer_noMSCA", [0, 2]),
        ("MMSCATrainer_noGAF", [2, 0]),
        ("MMSCATrainer_noMSCA_noGAF", [0, 0]),
    ],
)
def test_an_ablation_removes_what_it_names_and_keeps_the_stems(trainer, counts):
    network, _ = example(trainer, "3d")
    assert [sum(isinstance(module, block) for module in network.modules()) for block in (MSCA, GAF)] == counts
    assert network.encoder.stems.block.conv.groups == 4


def peak_training_bytes(trainer, plans, batch):
    with FakeTensorMode():
        network, tracker = build(trainer, plans, batch[1]), MemTracker()
        tracker.track_external(network)
        with tracker:
            loss_of(network(torch.zeros(batch))).backward()
    return sum(device["Total"] for device in tracker.get_tracker_snapshot("peak").values())


FULL_SIZE = (32, 64, 128, 256, 320, 320)


@pytest.mark.parametrize("trainer", ["MMSCATrainer", "MMSCATrainer_noGAF", "MMSCATrainer_noMSCA"])
@pytest.mark.parametrize(
    ("plans", "batch"),
    [
        (architecture(widths=FULL_SIZE), (2, 4, 128, 128, 128)),
        (architecture(widths=FULL_SIZE, residual=True), (2, 4, 128, 128, 128)),
        (architecture(widths=(32, 64, 128, 256, 512, 512), axes=2), (105, 4, 192, 160)),
        (architecture(widths=FULL_SIZE[:3], **ANISOTROPIC), (2, 1, 20, 320, 256)),
    ],
    ids=["3d", "residual", "2d", "anisotropic"],
)
def test_training_needs_at_most_a_quarter_more_memory_than_nnunet(trainer, plans, batch):
    stock, own = (peak_training_bytes(each, plans, batch) / 2**30 for each in ("StockTrainer", trainer))
    print(f"{batch}: {own:.2f} GiB against {stock:.2f}")
    assert own <= 1.25 * stock
