"""Batches made on the training device, from cases that stay decoded while there is memory for them."""

import itertools
import threading
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from types import EllipsisType

import numpy as np
import torch
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset
from threadpoolctl import threadpool_limits
from torch import Tensor

from nnunet_mmmsca.training import upstream
from nnunet_mmmsca.training.engine import slices
from nnunet_mmmsca.training.engine.augmentation import (
    Augmentation,
    Box,
    PatchLocation,
    augment,
    locate_patch,
    resample_patch,
)
from nnunet_mmmsca.training.resumable import Batch
from nnunet_mmmsca.utils.machine import usable_cores
from nnunet_mmmsca.utils.memory import has_free_memory

BATCHES_AHEAD = 4
MAX_READERS = 6


@dataclass(frozen=True)
class CaseInfo:
    """A case's shape and foreground locations, which are needed to choose a patch."""

    shape: tuple[int, ...]
    class_locations: dict[int | tuple[int, ...], np.ndarray]


class CaseStore:
    """A thread-safe cache of decoded cases. A box is the same whether or not its case is cached.

    Cases are drawn uniformly, so keeping the first that fit is as good as any eviction rule.
    """

    def __init__(
        self,
        dataset: nnUNetBaseDataset,
        *,
        budget: int,
        dtype: torch.dtype,
        pinned: bool,
        oversampled: Sequence[int] = (),
    ) -> None:
        self._oversampled = list(oversampled)
        self._dataset, self._budget, self._dtype, self._pinned = dataset, budget, dtype, pinned
        self._infos: dict[str, CaseInfo] = {}
        self._cache: dict[str, tuple[Tensor, Tensor]] = {}
        self._admitted: set[str] = set()
        self._lock = threading.Lock()
        self.cached_bytes = 0

    def info(self, case: str) -> CaseInfo:
        if case not in self._infos:
            image, labels, _, properties = self._dataset.load_case(case)
            foreground = properties["class_locations"]
            if self._oversampled:
                sampled = upstream.sample_foreground(labels[:], self._oversampled)
                foreground = sampled if any(map(len, sampled.values())) else foreground
            index = np.int16 if max(image.shape) < 2**14 else np.int64
            locations = {key: np.asarray(voxels, index) for key, voxels in foreground.items()}
            self._infos[case] = CaseInfo(tuple(image.shape[1:]), locations)
        return self._infos[case]

    def read(self, case: str, box: Box) -> tuple[Tensor, Tensor]:
        """Return a copy of the image and of the labels within `box`."""
        within = (slice(None), *box)
        if case in self._cache:
            image, labels = (volume[within] for volume in self._cache[case])
        else:
            arrays = self._dataset.load_case(case)[:2]
            if self._admit(case, arrays[0].size * self._dtype.itemsize + arrays[1].size * arrays[1].dtype.itemsize):
                self._cache[case] = _decode(arrays[0], ...).to(self._dtype), _decode(arrays[1], ...)
                return self.read(case, box)
            image, labels = (_decode(array, within) for array in arrays)
        return self._copy(image, self._dtype), self._copy(labels, labels.dtype)

    def _admit(self, case: str, size: int) -> bool:
        with self._lock:
            if case in self._admitted or self.cached_bytes + size > self._budget or not has_free_memory():
                return False
            self._admitted.add(case)
            self.cached_bytes += size
            return True

    def _copy(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.empty(source.shape, dtype=dtype, pin_memory=self._pinned).copy_(source)


def _decode(array: np.ndarray, index: Box | EllipsisType) -> Tensor:
    """Read part of a blosc2 array or, if nnU-Net 2.5 or older preprocessed it, of a read-only memory map."""
    return torch.from_numpy(np.require(array[index], requirements="W"))


@dataclass(frozen=True)
class Sample:
    case: str
    location: PatchLocation


@dataclass(frozen=True)
class Crop:
    """The contents of a sample's box. `values` are its labels from 0 up, listed only if it is to be interpolated."""

    image: Tensor
    labels: Tensor
    values: list[int]


class BatchMaker:
    """A replacement for nnU-Net's loader, in three steps: choosing, reading, and augmenting on the device."""

    def __init__(self, stock: nnUNetDataLoader, store: CaseStore, device: torch.device) -> None:
        self._stock, self._store, self._device = stock, store, device
        self.augmentation = Augmentation.of(stock.transforms)
        # On a CPU, a patch that is transformed by itself stays in the cache.
        self.batches_slices = stock.patch_size_was_2d and device.type != "cpu" and slices.covers(self.augmentation)

    def choose(self) -> list[Sample]:
        """Choose a batch's cases and boxes with nnU-Net's own code, including its foreground oversampling."""
        samples = []
        for position, case in enumerate(self._stock.get_indices()):
            info = self._store.info(case)
            foreground = self._stock.get_do_oversample(position)
            start, end = self._stock.get_bbox(info.shape, foreground, info.class_locations)
            patch, matrix = self._stock.final_patch_size, self.augmentation.draw_matrix()
            samples.append(Sample(case, locate_patch(info.shape, start=start, end=end, patch=patch, matrix=matrix)))
        return samples

    def read(self, sample: Sample) -> Crop:
        """Read a sample's box. This draws no random numbers, so it may run in any thread."""
        image, labels = self._store.read(sample.case, sample.location.box)
        if sample.location.matrix is None and not self.batches_slices:
            return Crop(image, labels, [])
        foreground = labels.numpy()[labels.numpy() > 0]
        return Crop(image, labels, [0, *np.flatnonzero(np.bincount(foreground)).tolist()])

    def assemble(self, samples: list[Sample], crops: list[Crop]) -> Batch:
        locations = [sample.location for sample in samples]
        if self.batches_slices:
            boxes, values = [(crop.image, crop.labels) for crop in crops], {v for crop in crops for v in crop.values}
            images, labels = slices.resample_slices(boxes, locations, sorted(values), self._device)
            images, labels = slices.augment_slices(images, labels, self.augmentation)
        else:
            images, labels = map(torch.stack, zip(*map(self._patch, locations, crops), strict=True))
        self.augmentation.mask(images, labels)
        return {
            "data": images,
            "target": self.augmentation.targets(labels),
            "keys": [sample.case for sample in samples],
        }

    def _patch(self, location: PatchLocation, crop: Crop) -> tuple[Tensor, Tensor]:
        image, labels = (each.to(self._device, non_blocking=True) for each in (crop.image, crop.labels))
        image, labels = resample_patch(image, labels, location, values=crop.values)
        if self._stock.patch_size_was_2d:
            image, labels = image[:, 0], labels[:, 0]
        return augment(image, labels, self.augmentation.per_sample)


def stream_batches(maker: BatchMaker, *, seed: tuple[int, ...], start: int) -> Generator[Batch, None, None]:
    """Yield batches without end, reading their boxes ahead in threads.

    Batch number `n` depends only on `seed` and `n`, so a resumed run sees exactly the batches that it would have.
    """
    ahead: deque[tuple[list[Sample], list[Future[Crop]]]] = deque()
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
    """Limit a reader to one OpenMP thread. With more threads than cores, every layer of a CPU step slows down."""
    torch.get_num_threads()  # torch sets a thread's team size on first use, which would undo the limit.
    threadpool_limits(1, user_api="openmp")


def seed_generators(*key: int) -> None:
    """Seed the global generators of NumPy and torch, from which nnU-Net and batchgeneratorsv2 draw."""
    words = np.random.SeedSequence(key).generate_state(4)
    np.random.seed(words[1:])
    torch.manual_seed(int(words[0]))
