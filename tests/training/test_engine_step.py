"""The engine's step against nnU-Net's."""

import copy
import sys

import pytest
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import nn
from torch.nn.utils import parameters_to_vector

from nnunet_mmmsca.network.msca import upsample_linearly
from nnunet_mmmsca.training import upstream
from nnunet_mmmsca.training.devices import in_fastest_layout, why_not_compile
from nnunet_mmmsca.training.engine.layers import use_faster_layers
from nnunet_mmmsca.training.engine.optimizers import use_fused_step
from nnunet_mmmsca.training.trainers import FastUNetTrainer, MMSCATrainer

from helpers import NEEDS_GPU
from preprocessed import CLASSES, REGIONS


def started(trainer):
    trainer.initialize()
    return trainer, next(trainer.get_dataloaders()[0])


def weights(trainer):
    return parameters_to_vector(trainer.network.parameters()).detach()


@pytest.mark.parametrize("configuration", ["3d", "2d", "thick"])  # The last has maps that are 2 voxels deep.
@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 0.01), (True, 0.3)], ids=["float32", "bfloat16"])
def test_steps_move_the_weights_as_nnunets_do(make_trainer, monkeypatch, configuration, bfloat16, tolerance):
    monkeypatch.setattr(upstream, "has_bfloat16", lambda: bfloat16)
    ours, batch = started(make_trainer(FastUNetTrainer, configuration, seed=0))
    theirs, _ = started(make_trainer(nnUNetTrainer, configuration))
    theirs.network.load_state_dict(ours.network.state_dict())
    start = weights(ours)
    for _ in range(3):
        loss = ours.train_step(batch)["loss"].item()
        assert loss == pytest.approx(theirs.train_step(batch)["loss"], abs=tolerance / 10)
    assert (weights(ours) - weights(theirs)).norm() < tolerance * (weights(theirs) - start).norm()


def test_the_sliding_window_gets_the_planned_networks_output(make_trainer):
    trainer, batch = started(make_trainer(FastUNetTrainer))
    planned = trainer.build_network_architecture(trainer.plans_manager, trainer.configuration_manager, 4, 3)
    planned.load_state_dict(trainer.network.state_dict())
    with torch.inference_mode():
        torch.testing.assert_close(trainer.network(batch["data"][:1]), planned(batch["data"][:1]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_norm_is_instance_norm_and_keeps_the_layout(compiled):
    planned = nn.InstanceNorm3d(5, affine=True)
    nn.init.normal_(planned.weight), nn.init.normal_(planned.bias)
    ours = copy.deepcopy(planned)
    use_faster_layers(ours, torch.device("cpu"))
    features = in_fastest_layout(torch.randn(3, 5, 4, 6, 7) * 3 + 2, compiled=False).requires_grad_()
    outputs = (torch.compile(ours, backend="aot_eager") if compiled else ours)(features), planned(features)
    assert outputs[0].is_contiguous(memory_format=torch.channels_last_3d)
    torch.testing.assert_close(*outputs)
    gradient = torch.randn_like(features)
    torch.testing.assert_close(*(torch.autograd.grad(output, features, gradient) for output in outputs))


@pytest.mark.parametrize(("kind", "dataset"), [(MMSCATrainer, REGIONS), (FastUNetTrainer, CLASSES)])
def test_network_and_loss_compile_as_one_graph(make_trainer, kind, dataset):
    trainer, batch = started(make_trainer(kind, dataset=dataset))
    images = in_fastest_layout(batch["data"], compiled=True)

    def loss():
        return trainer.loss(trainer.network(images), batch["target"])

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")()
    compiled.backward()
    torch.testing.assert_close(compiled, loss(), atol=1e-4, rtol=0)


def test_forward_and_backward_read_nothing_back_from_the_device(make_trainer):
    trainer, batch = started(make_trainer(MMSCATrainer))
    outputs = trainer.network.to("meta")(batch["data"].to("meta"))
    trainer.loss(outputs, [target.to("meta") for target in batch["target"]]).backward()
    assert trainer.network.encoder.stems.block.conv.weight.grad.is_meta


def test_an_overflow_in_the_first_step_leaves_the_momentum_at_zero():
    weight = nn.Parameter(torch.ones(1000))
    optimiser, scaler = torch.optim.SGD([weight], 0.1, momentum=0.5), torch.GradScaler("cpu")
    use_fused_step(optimiser)
    for factor in (torch.inf, 1.0):
        optimiser.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.unscale_(optimiser)
        scaler.step(optimiser)
        scaler.update()
    torch.testing.assert_close(weight.detach(), torch.full((1000,), 0.9))


def test_training_goes_on_where_compiling_is_unavailable(make_trainer, monkeypatch, capsys):
    monkeypatch.setattr(nnUNetTrainer, "_do_i_compile", lambda _: True)  # As on a GPU.
    why_not_compile.cache_clear()
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        trainer, batch = started(make_trainer(MMSCATrainer))
        assert trainer.train_step(batch)["loss"].isfinite()
    assert "Training without torch.compile" in capsys.readouterr().out


def test_training_goes_on_where_only_the_network_does_not_compile(make_trainer, capsys):
    def failing(*_):
        raise RuntimeError("no kernel")

    trainer, batch = started(make_trainer(MMSCATrainer))
    trainer.network = torch.compile(trainer.network, backend=failing)
    try:
        assert trainer.train_step(batch)["loss"].isfinite() and trainer.validation_step(batch)["tp_hard"].size
    finally:
        torch.compiler.set_stance("default")
    assert "fails on this network" in capsys.readouterr().out


@pytest.mark.parametrize("factor", [1, 2, 3, 4])
@pytest.mark.parametrize("size", [1, 5])
def test_the_compilers_upsampling_is_linear_interpolation(factor, size):
    features = torch.randn(2, 3, size)
    expected = nn.functional.interpolate(features, factor * size, mode="linear")
    torch.testing.assert_close(upsample_linearly(features, factor, 2), expected)


@pytest.mark.gpu
@NEEDS_GPU
@pytest.mark.parametrize("compiled", ["true", "false"])
def test_on_a_gpu_the_network_learns_and_no_step_waits_for_it(make_trainer, monkeypatch, compiled):
    monkeypatch.setenv("nnUNet_compile", compiled)
    trainer = make_trainer(MMSCATrainer, device="cuda", seed=0)
    trainer.initialize()
    loader = trainer.get_dataloaders()[0]
    losses = [trainer.train_step(next(loader))["loss"] for _ in range(20)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses += [trainer.train_step(next(loader))["loss"] for _ in range(200)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses[-20:]).mean() < torch.stack(losses[:20]).mean() - 0.3


@pytest.mark.parametrize("axes", [None, (1,), (0, 1, 2)])
def test_validation_takes_the_mirrorings_as_one_batch_with_the_same_result(axes):
    network, batches, tile, results = nn.Conv3d(2, 3, 3, padding=1), [], torch.randn(1, 2, 4, 5, 6), []
    network.register_forward_pre_hook(lambda _, x: batches.append(len(x[0])))
    module = sys.modules[nnUNetTrainer.__module__]
    with upstream.batched_mirroring():
        batching = module.nnUNetPredictor
    for kind in (batching, module.nnUNetPredictor):
        predictor = kind(device=torch.device("cpu"))
        predictor.network, predictor.allowed_mirroring_axes = network, axes
        results.append(predictor._internal_maybe_mirror_and_predict(tile))
    count = 2 ** len(axes or ())
    assert batches == [count] + [1] * count
    torch.testing.assert_close(*results)
