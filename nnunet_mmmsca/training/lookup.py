"""Finding a trainer as nnU-Net does."""

import inspect
import io
import warnings
from contextlib import redirect_stdout
from typing import Any

from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.training import trainers
from nnunet_mmmsca.training.families import ABLATION, ROBUST

_OF_THE_NETWORK = ("build_network_architecture", "msca", "gaf", "stand_ins")


def find_trainer(name: str) -> Any:
    return getattr(trainers, name) if name in trainers.__all__ else search_as_nnunet(name)


def search_as_nnunet(name: str) -> Any:
    """It imports every trainer that nnU-Net has, which takes a second."""
    try:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # From other trainers, which the search imports.
            return recursive_find_trainer_class_by_name(name)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise MMSCAError(f"nnU-Net finds no trainer {name!r}. Ours are {', '.join(trainers.__all__)}.") from error


def same_network(trainer: type) -> str | None:
    """Which of our trainers of a U-Net builds the network that this one does."""

    def builds(kind: type) -> list[object]:
        return [inspect.getattr_static(kind, key, None) for key in _OF_THE_NETWORK]

    return next((name for name in (*ABLATION, ROBUST) if builds(find_trainer(name)) == builds(trainer)), None)


def build_network(
    trainer: Any, plans: PlansManager, configuration: ConfigurationManager, dataset: dict[str, Any]
) -> nn.Module:
    """As nnU-Net's predictor does: without deep supervision."""
    channels = determine_num_input_channels(plans, configuration, dataset)
    heads = plans.get_label_manager(dataset).num_segmentation_heads
    return trainer.build_network_architecture(plans, configuration, channels, heads, False)
