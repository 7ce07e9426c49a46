"""Preprocessed cases: kept decoded while the budget lasts, and otherwise read a box at a time."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from torch import Tensor

from nnunet_mmmsca.training.engine.memory import has_room

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Outline:
    """What choosing a patch needs to know of a case."""

    shape: tuple[int, ...]
    class_locations: dict[Any, np.ndarray]


class CaseStore:
    """Safe to read from many threads. A box is the same whether or not its case is cached.

    Cases are drawn uniformly, so keeping the first that fit is as good as any eviction rule.
    """

    def __init__(
        self, dataset: Any, *, budget: int, dtype: torch.dtype, pinned: bool, oversampled: Sequence[int] = ()
    ) -> None:
        self._oversampled = list(oversampled)
        self._dataset, self._budget, self._dtype, self._pinned = dataset, budget, dtype, pinned
        self._outlines: dict[str, Outline] = {}
        self._cache: dict[str, tuple[Tensor, Tensor]] = {}
        self._admitted: set[str] = set()
        self._lock = threading.Lock()
        self.cached_bytes = 0

    def outline(self, case: str) -> Outline:
        if case not in self._outlines:
            image, labels, _, properties = self._dataset.load_case(case)
            found = properties["class_locations"]
            if self._oversampled:
                own = DefaultPreprocessor._sample_foreground_locations(labels[:], self._oversampled)
                found = own if any(map(len, own.values())) else found
            index = np.int16 if max(image.shape) < 2**14 else np.int64
            locations = {key: np.asarray(voxels, index) for key, voxels in found.items()}
            self._outlines[case] = Outline(tuple(image.shape[1:]), locations)
        return self._outlines[case]

    def read(self, case: str, box: Box) -> tuple[Tensor, Tensor]:
        """A copy of the image and of the labels within `box`."""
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
            if case in self._admitted or self.cached_bytes + size > self._budget or not has_room():
                return False
            self._admitted.add(case)
            self.cached_bytes += size
            return True

    def _copy(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.empty(source.shape, dtype=dtype, pin_memory=self._pinned).copy_(source)


def _decode(array: Any, index: Any) -> Tensor:
    """`array` is compressed by blosc2 or, if nnU-Net 2.5 or older preprocessed it, a read-only memory map."""
    return torch.from_numpy(np.require(array[index], requirements="W"))
