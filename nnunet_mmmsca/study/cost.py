"""How much work a run is, counted in forward passes of one patch."""

import math
import time
from contextlib import nullcontext
from typing import Any

import torch
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window

from nnunet_mmmsca.study.configure import Experiment
from nnunet_mmmsca.study.runs import Cost
from nnunet_mmmsca.training.engine import arithmetic
from nnunet_mmmsca.training.engine.layers import use_faster_layers
from nnunet_mmmsca.training.engine.trainer import EngineTrainer
from nnunet_mmmsca.training.lookup import build_network, find_trainer
from nnunet_mmmsca.training.schedule import Schedule, named_schedule

PASSES_PER_STEP = 3  # A backward pass costs about two forward passes.


def cost_of(experiment: Experiment, trainer: Any) -> Cost:
    configuration = experiment.configuration
    schedule = Schedule.from_configuration(
        named_schedule(getattr(trainer, "__name__", "")) | configuration.configuration
    ).for_trainer(trainer)
    patch = configuration.patch_size
    shape = [max(round(a), b) for a, b in zip(configuration.median_image_size_in_voxels, patch, strict=True)]
    tiles = math.prod(map(len, compute_steps_for_sliding_window(shape, patch, 0.5)))
    slices = experiment.plans.original_median_shape_after_transp[0] if len(patch) == 2 else 1
    batches = PASSES_PER_STEP * schedule.num_iterations_per_epoch + schedule.num_val_iterations_per_epoch
    return Cost(schedule.num_epochs, batches * configuration.batch_size, slices * tiles * 2 ** len(patch))


def seconds_per_pass(trainer: str, experiment: Experiment, dataset: dict[str, Any], *, device: str) -> float:
    """Time a training step of this trainer's network on one patch. Loading is not included."""
    configuration, channels = experiment.configuration, len(dataset["channel_names"])
    network = build_network(find_trainer(trainer), experiment.plans, configuration, dataset).to(device)
    patch = torch.randn(1, channels, *configuration.patch_size, device=device)
    on_engine = issubclass(find_trainer(trainer), EngineTrainer)
    if on_engine:
        use_faster_layers(network, patch.device)
        patch = arithmetic.in_fastest_layout(patch, compiled=False)
    times: list[float] = []
    while len(times) < 3 and sum(times) < 10:  # The first step is slower, which matters only when steps are short.
        start = time.perf_counter()
        with arithmetic.autocast(patch.device) if on_engine else nullcontext():
            loss = network(patch).mean()
        loss.backward()
        loss.item()
        times.append(time.perf_counter() - start)
    return min(times) / PASSES_PER_STEP
