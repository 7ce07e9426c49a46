"""nnU-Net unloads this module after its search, so classes defined here could not be pickled. Only re-export."""

from nnunet_mmmsca.training.trainers import *  # noqa: F403
