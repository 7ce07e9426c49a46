"""nnU-Net's preprocessing, for scans that are not in one of its raw datasets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunet_mmmsca.brats.descriptions import declared_channels
from nnunet_mmmsca.brats.volumes import LPS, RAS, Scan, Volume


@dataclass(frozen=True)
class Preprocessing:
    plans: PlansManager
    configuration: ConfigurationManager
    dataset: dict[str, Any]

    @cached_property
    def channels(self) -> tuple[str, ...]:
        """Numbered if their names do not tell them apart, as with four that are all called MRI."""
        names = declared_channels(self.dataset)
        return names if len(set(names)) == len(names) else tuple(f"channel {index}" for index in range(len(names)))

    def turned(self, scan: Scan, *, as_stock: bool = False) -> list[Volume]:
        """By channel, with zeros for an absent one. A reader that ignores orientation showed BraTS in LPS."""
        grid = next(iter(scan.values()))
        reorients = self.plans.plans.get("image_reader_writer", "").endswith("WithReorient")
        blank = replace(grid, voxels=np.broadcast_to(np.float32(0), grid.voxels.shape))
        affine = RAS if reorients else grid.affine if as_stock else LPS
        return [scan.get(name, blank).oriented_like(affine) for name in self.channels]

    def run(self, volumes: Sequence[Volume], labels: Volume | None = None) -> tuple[np.ndarray, np.ndarray, Any]:
        """The image, the labels and nnU-Net's properties."""
        zooms = volumes[0].image_of(volumes[0].voxels, in_mm=True).header.get_zooms()
        return self.configuration.preprocessor_class(verbose=False).run_case_npy(
            np.array([volume.voxels.T for volume in volumes], np.float32, order="C"),
            labels and np.array([labels.oriented_like(volumes[0].affine).voxels.T], np.int16, order="C"),
            {"spacing": [float(size) for size in zooms[::-1]]},
            self.plans,
            self.configuration,
            self.dataset,
        )

    def save(self, scan: Scan, labels: np.ndarray | None, stem: Path) -> None:
        """As a training case. `labels` have the dataset's values, and none means only background."""
        grid = next(iter(scan.values()))
        mask = replace(grid, voxels=np.zeros(grid.voxels.shape, np.uint8) if labels is None else labels)
        image, target, properties = self.run(self.turned(scan), mask)
        image, target = image.astype(np.float32, copy=False), target.astype(np.int16)
        (blocks, chunks), (target_blocks, target_chunks) = (
            comp_blosc2_params(each.shape, tuple(self.configuration.patch_size), each.itemsize)
            for each in (image, target)
        )
        nnUNetDatasetBlosc2.save_case(
            image, target, properties, str(stem), chunks, blocks, target_chunks, target_blocks
        )
