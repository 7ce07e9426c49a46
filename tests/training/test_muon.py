"""Muon on the engine, and the trainer that uses it."""

import copy

import pytest
import torch
from torch import nn

from nnunet_mmmsca.nnunet.config import Schedule
from nnunet_mmmsca.training import upstream
from nnunet_mmmsca.training.devices import in_fastest_layout
from nnunet_mmmsca.training.engine.optimizers import MuonWithAdamW, warmup_poly_lr
from nnunet_mmmsca.training.trainers import FastUNetTrainer, MMSCATrainer, MMSCATrainer_fast


def small_network():
    return nn.Sequential(nn.Conv3d(2, 8, 3), nn.Conv3d(8, 16, 3), nn.Conv3d(16, 3, 1))


@pytest.mark.parametrize("bfloat16", [True, False])
def test_hidden_weights_get_an_orthogonal_update_and_the_others_adamws(monkeypatch, bfloat16):
    monkeypatch.setattr(upstream, "has_bfloat16", lambda: bfloat16)
    network = small_network()
    twin, before = copy.deepcopy(network), network[1].weight.detach().clone()
    images = in_fastest_layout(torch.randn(4, 2, 9, 9, 9), compiled=False)
    for each, optimiser in (
        (network, MuonWithAdamW(network, rate=0.01)),
        (twin, torch.optim.AdamW(twin.parameters(), 0.01)),
    ):
        each(images).sin().sum().backward()
        optimiser.step()
    for name, parameter in network.named_parameters():
        assert torch.allclose(parameter, twin.get_parameter(name), atol=1e-6) == (name != "1.weight")
    update = (before * (1 - 0.01 * 0.05) - network[1].weight.detach()).flatten(1) / (0.01 * 0.2 * (8 * 27) ** 0.5)
    assert torch.linalg.svdvals(update)[:3].min() > 0.5 and torch.linalg.svdvals(update).max() < 1.5
    assert torch.allclose(update, update.bfloat16().float(), atol=1e-5) == bfloat16


def test_a_float16_overflow_skips_the_whole_update():
    network, scaler = small_network(), torch.GradScaler("cpu")
    optimiser, before = MuonWithAdamW(network, rate=0.01), copy.deepcopy(network.state_dict())
    for factor, changed in ((torch.inf, False), (1, True)):
        optimiser.zero_grad()
        scaler.scale(network(torch.randn(1, 2, 5, 5, 5)).sum() * factor).backward()
        scaler.step(optimiser)
        scaler.update()
        assert all(torch.equal(before[name], weight) != changed for name, weight in network.state_dict().items())


def test_the_rate_rises_for_a_twentieth_of_the_steps_and_then_decays():
    rates = [warmup_poly_lr(0.01, step=step, steps=400) for step in range(400)]
    assert rates.index(max(rates)) == 19 and rates[200] == pytest.approx(0.01 * 0.5**0.9) and 0 < rates[-1] < 1e-4


@pytest.mark.parametrize(("planned", "taken"), [((1000, 250), (250, 250)), ((18, 100), (5, 90)), ((1, 2), (1, 1))])
def test_the_fast_trainer_takes_a_quarter_of_the_steps(planned, taken):
    assert Schedule(*planned).for_trainer(MMSCATrainer_fast) == Schedule(*taken)
    assert Schedule(*planned).for_trainer(MMSCATrainer) == Schedule(*planned)


def test_any_engine_trainer_takes_muon_and_learns_with_it(make_trainer, device):
    trainer = make_trainer(FastUNetTrainer, device=device.type, optimizer="muon", seed=0, num_iterations_per_epoch=10)
    trainer.initialize()
    batch = next(trainer.get_dataloaders()[0])
    losses = [trainer.train_step(batch)["loss"].item() for _ in range(30)]
    assert isinstance(trainer.optimizer, MuonWithAdamW) and losses[-1] < losses[0] - 0.5
