"""How large a trainer's network is."""

from typing import Any

import torch
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch.utils.flop_counter import FlopCounterMode

from nnunet_mmmsca.training.lookup import build_network, find_trainer
from nnunet_mmmsca.training.trust import require_known_network


def network_size(trainer: str, plans: dict[str, Any], configuration: str, dataset: dict[str, Any]) -> tuple[int, int]:
    """Its parameters, and the floating-point operations of its convolutions and matrix products for one patch.

    Nothing is computed or allocated, and no checkpoint is opened.
    """
    network, batch = _empty(trainer, plans, configuration, dataset)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(batch[:1])
    return sum(parameter.numel() for parameter in network.parameters()), counter.get_total_flops()


def training_bytes(trainer: str, plans: dict[str, Any], configuration: str, dataset: dict[str, Any]) -> int:
    """Of the tensors that a float32 forward pass of one planned batch keeps for the backward pass, weights included."""
    network, batch = _empty(trainer, plans, configuration, dataset)
    kept: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        kept[id(storage)] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        network(batch)
    return sum(storage.nbytes() for storage in kept.values())


def _empty(
    trainer: str, plans: dict[str, Any], configuration: str, dataset: dict[str, Any]
) -> tuple[torch.nn.Module, torch.Tensor]:
    manager = PlansManager(plans)
    planned = manager.get_configuration(configuration)
    require_known_network(planned)
    channels = determine_num_input_channels(manager, planned, dataset)
    with torch.device("meta"):
        batch = torch.empty(planned.configuration.get("batch_size", 1), channels, *planned.patch_size)
        return build_network(find_trainer(trainer), manager, planned, dataset).to("meta"), batch
