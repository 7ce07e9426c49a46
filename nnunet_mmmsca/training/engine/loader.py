"""Batches made on the training device."""

import itertools
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from threadpoolctl import threadpool_limits
from torch import Tensor

from nnunet_mmmsca.parallel import usable_cores
from nnunet_mmmsca.training.engine.intensity import augment
from nnunet_mmmsca.training.engine.recipe import Recipe
from nnunet_mmmsca.training.engine.spatial import Placement, place, resample
from nnunet_mmmsca.training.engine.store import CaseStore

BATCHES_AHEAD = 4
MAX_READERS = 6


@dataclass(frozen=True)
class Sample:
    case: str
    placement: Placement


@dataclass(frozen=True)
class Contents:
    """What a sample's box holds. `values` are its labels from 0 up, found only if it is to be interpolated."""

    image: Tensor
    labels: Tensor
    values: list[int]


class BatchMaker:
    """Does the work of nnU-Net's loader in three parts: choosing, reading, and augmenting on the device."""

    def __init__(self, stock: nnUNetDataLoader, store: CaseStore, device: torch.device) -> None:
        self._stock, self._store, self._device = stock, store, device
        self._recipe = Recipe.of(stock.transforms)

    def choose(self) -> list[Sample]:
        """nnU-Net's own code picks the cases and the boxes, with its foreground oversampling."""
        samples = []
        for position, case in enumerate(self._stock.get_indices()):
            outline = self._store.outline(case)
            foreground = self._stock.get_do_oversample(position)
            start, end = self._stock.get_bbox(outline.shape, foreground, outline.class_locations)
            patch, matrix = self._stock.final_patch_size, self._recipe.draw_matrix()
            samples.append(Sample(case, place(outline.shape, start=start, end=end, patch=patch, matrix=matrix)))
        return samples

    def read(self, sample: Sample) -> Contents:
        """Draws no random numbers, so it may run in any thread."""
        image, labels = self._store.read(sample.case, sample.placement.box)
        if sample.placement.matrix is None:
            return Contents(image, labels, [])
        foreground = labels.numpy()[labels.numpy() > 0]
        return Contents(image, labels, [0, *np.flatnonzero(np.bincount(foreground)).tolist()])

    def assemble(self, samples: list[Sample], contents: list[Contents]) -> dict[str, Any]:
        pairs = [self._patch(sample.placement, each) for sample, each in zip(samples, contents, strict=True)]
        images, labels = (torch.stack(tensors) for tensors in zip(*pairs, strict=True))
        self._recipe.mask(images, labels)
        return {"data": images, "target": self._recipe.targets(labels), "keys": [sample.case for sample in samples]}

    def _patch(self, placement: Placement, contents: Contents) -> tuple[Tensor, Tensor]:
        image, labels = (each.to(self._device, non_blocking=True) for each in (contents.image, contents.labels))
        image, labels = resample(image, labels, placement, values=contents.values)
        if self._stock.patch_size_was_2d:
            image, labels = image[:, 0], labels[:, 0]
        return augment(image, labels, self._recipe.per_sample)


def stream_batches(maker: BatchMaker, *, seed: tuple[int, ...], start: int) -> Generator[dict[str, Any], None, None]:
    """Endless batches, whose boxes are read ahead in threads.

    Batch number `n` depends only on `seed` and `n`, so a resumed run sees exactly the batches that it would have.
    """
    ahead: deque[tuple[list[Sample], list[Future[Contents]]]] = deque()
    with ThreadPoolExecutor(min(usable_cores(), MAX_READERS), initializer=_stay_on_one_core) as readers:
        for number in itertools.count(start):
            while len(ahead) <= BATCHES_AHEAD:
                seed_generators(*seed, number + len(ahead), 0)
                samples = maker.choose()
                ahead.append((samples, [readers.submit(maker.read, sample) for sample in samples]))
            samples, reads = ahead.popleft()
            seed_generators(*seed, number, 1)  # This also seeds any dropout in the step that follows.
            yield maker.assemble(samples, [read.result() for read in reads])


def _stay_on_one_core() -> None:
    """With an OpenMP team for each reader there are more threads than cores, and every layer of a CPU step slows."""
    torch.get_num_threads()  # torch sets a thread's team size on first use, which would undo the limit.
    threadpool_limits(1, user_api="openmp")


def seed_generators(*key: int) -> None:
    """nnU-Net and batchgeneratorsv2 draw from the global generators of NumPy and torch."""
    words = np.random.SeedSequence(key).generate_state(4)
    np.random.seed(words[1:])
    torch.manual_seed(int(words[0]))
