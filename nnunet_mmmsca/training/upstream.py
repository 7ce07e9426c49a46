"""Every use of a private name in torch, nnU-Net and batchgenerators. Check these when one of them is upgraded."""

from __future__ import annotations

import itertools
import multiprocessing.dummy
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from batchgenerators.dataloading.nondet_multi_threaded_augmenter import NonDetMultiThreadedAugmenter
from batchgeneratorsv2.transforms.noise.gaussian_blur import _build_kernel
from nnunetv2.ensembling.ensemble import ensemble_crossvalidations
from nnunetv2.evaluation.evaluate_predictions import compute_metrics_on_folder
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor, nn
from torch._dynamo.exc import TorchDynamoException
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.parallel import DistributedDataParallel

ConvNd = _ConvNd
InstanceNormNd = _InstanceNorm
CompileError = TorchDynamoException

MAX_MIRRORED_VOXELS = 2**19  # A larger batch gains nothing, and needs more memory.


class EngineHooks:
    """A mixin that connects the private hooks of `nnUNetTrainer` to public members of the engine's trainer."""

    compiled: bool
    training_loss: Callable[[], nn.Module]

    def _do_i_compile(self) -> bool:
        return self.compiled

    def _build_loss(self) -> nn.Module:
        return self.training_loss()


class _BatchingPredictor(nnUNetPredictor):
    def _internal_maybe_mirror_and_predict(self, x: Tensor) -> Tensor:
        axes = [axis + 2 for axis in (self.use_mirroring and self.allowed_mirroring_axes) or ()]
        flips = [flip for count in range(len(axes) + 1) for flip in itertools.combinations(axes, count)]
        if len(flips) * x[:, 0].numel() > MAX_MIRRORED_VOXELS:
            return super()._internal_maybe_mirror_and_predict(x)
        outputs = self.network(torch.cat([x.flip(flip) for flip in flips])).chunk(len(flips))
        return torch.stack([output.flip(flip) for output, flip in zip(outputs, flips, strict=True)]).mean(dim=0)


def batched_mirroring() -> AbstractContextManager[object]:
    """Return a context in which a trainer's validation takes the mirrorings of a small tile as one batch."""
    return mock.patch(f"{nnUNetTrainer.__module__}.nnUNetPredictor", _BatchingPredictor)


@contextmanager
def thread_pools() -> Iterator[None]:
    """Have nnU-Net export, score and ensemble masks in threads. Each of its processes takes seconds to import torch."""
    threads = SimpleNamespace(get_context=lambda _: multiprocessing.dummy)
    with ExitStack() as stack:
        for user in (nnUNetTrainer, compute_metrics_on_folder, ensemble_crossvalidations):
            stack.enter_context(mock.patch(f"{user.__module__}.multiprocessing", threads))
        yield


def wants_compile(trainer: nnUNetTrainer) -> bool:
    return nnUNetTrainer._do_i_compile(trainer)


def nnunet_loss(trainer: nnUNetTrainer) -> nn.Module:
    return nnUNetTrainer._build_loss(trainer)


def deep_supervision_scales(trainer: nnUNetTrainer) -> list[list[float]] | None:
    return trainer._get_deep_supervision_scales()


def best_dice_entry(trainer: nnUNetTrainer) -> dict[str, float | None]:
    """Return the entry of a checkpoint that holds the best pseudo Dice so far."""
    return {"_best_ema": trainer._best_ema}


def unwrapped(network: nn.Module) -> nn.Module:
    """Return the network within the wrappers of DDP and the compiler."""
    network = network.module if isinstance(network, DistributedDataParallel) else network
    return getattr(network, "_orig_mod", network)


def close_loader(loader: object) -> None:
    """End a loader's processes or threads, and free its cache."""
    if isinstance(loader, NonDetMultiThreadedAugmenter):
        loader._finish()
    elif isinstance(loader, Generator):
        loader.close()


def sample_foreground(labels: np.ndarray, values: Sequence[int]) -> dict[int, np.ndarray]:
    return DefaultPreprocessor._sample_foreground_locations(labels, values)


def gaussian_kernel(sigma: float) -> list[float]:
    return _build_kernel(sigma, truncate=6).tolist()


def has_bfloat16() -> bool:
    """Return whether this CPU has instructions for bfloat16."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def let_step_skip_overflows(optimizer: torch.optim.Optimizer) -> None:
    """Tell the gradient scaler that this optimiser's fused step checks for overflow itself."""
    vars(optimizer)["_step_supports_amp_scaling"] = True


def is_overflow(error: RuntimeError) -> bool:
    """Return whether nnU-Net's predictor found infinite logits. It has no class for that error."""
    return "Encountered inf" in str(error)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether a GPU is full. If even CUDA's context does not fit, torch raises only a general error."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
