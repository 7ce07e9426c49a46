"""Trainers that separate the engine's parts from chance. Put this folder in nnUNet_extTrainer."""

import itertools

import numpy as np
import torch
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform

from nnunet_mmmsca.training import trainers, upstream
from nnunet_mmmsca.training.engine.loader import seed_generators


class FastUNetTrainer_float32(trainers.FastUNetTrainer):
    def initialize(self):
        upstream.has_bfloat16 = lambda: False
        super().initialize()


class StockTrainer_paired(trainers.StockTrainer):
    """nnU-Net's own loader, step and validation, given the random numbers of the engine's run with the same seed.

    It needs nnUNet_n_proc_DA=0, and cannot be resumed.
    """

    def initialize(self):
        self._key = self.config.seed, self.fold + 1, 0
        seed_generators(*self._key, 0)
        super().initialize()

    def get_dataloaders(self):
        training, validation = super().get_dataloaders()
        loader = training.data_loader
        spatial = next(each for each in loader.transforms.transforms if isinstance(each, SpatialTransform))
        # The engine draws cases, boxes and rotations from one stream, and the other augmentations from a second.
        for owner, name in ((loader, "get_indices"), (loader, "get_bbox"), (spatial, "get_parameters")):
            setattr(owner, name, self._from_other_stream(getattr(owner, name)))
        return self._seeded(loader), validation

    def _seeded(self, loader):
        for number in itertools.count():
            seed_generators(*self._key, 1, number, 0)
            self._other = np.random.get_state(), torch.get_rng_state()
            seed_generators(*self._key, 1, number, 1)
            yield loader.generate_train_batch()

    def _from_other_stream(self, draw):
        def swapped(*arguments, **options):
            self._swap_streams()
            result = draw(*arguments, **options)
            self._swap_streams()
            return result

        return swapped

    def _swap_streams(self):
        (of_numpy, of_torch), self._other = self._other, (np.random.get_state(), torch.get_rng_state())
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)
