"""Training with sequences left out."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnunet_mmmsca.training.judged import JudgedTrainer
from nnunet_mmmsca.training.safe import Batch

WHOLE_SHARE = 0.5  # Of the patches, which keep every sequence that their case has.


class DroppingTrainer(JudgedTrainer):
    """An absent sequence is all zeros, which nnU-Net's preprocessing keeps and its augmentation does not."""

    def train_step(self, batch: Batch) -> dict[str, Tensor]:
        present = sequences_in(batch, self)
        kept = [each if np.random.random() < WHOLE_SHARE else draw_part(each) for each in present]
        return super().train_step(batch | {"data": keep(batch["data"], kept)})


def sequences_in(batch: Batch, trainer: Any) -> list[np.ndarray]:
    """For each sample, whether its case has each sequence."""
    return [_present(trainer.dataset_class, trainer.preprocessed_dataset_folder, case) for case in batch["keys"]]


@functools.cache
def _present(dataset_class: Any, folder: str, case: str) -> np.ndarray:
    """The middle slice usually tells, which spares decoding the rest."""
    image = dataset_class(folder, [case]).load_case(case)[0]
    middle = image[:, image.shape[1] // 2]
    return np.array([plane.any() or image[channel].any() for channel, plane in enumerate(middle)])


def draw_part(present: np.ndarray) -> np.ndarray:
    """Each subset that is neither empty nor whole is equally likely. A lone sequence stays."""
    while present.sum() > 1:
        part = present & (np.random.random(len(present)) < 0.5)
        if 0 < part.sum() < present.sum():
            return part
    return present


def keep(images: Tensor, kept: Sequence[np.ndarray]) -> Tensor:
    """Zeros each sample's other sequences. Later channels, which hold a cascade's first segmentation, stay."""
    mask = torch.ones(images.shape[:2], dtype=images.dtype)
    mask[:, : len(kept[0])] = torch.from_numpy(np.array(kept))
    return images * mask.to(images.device, non_blocking=True).view(*mask.shape, *[1] * (images.ndim - 2))
