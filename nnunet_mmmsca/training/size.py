"""How large a trainer's network is."""

from typing import Any

import torch
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch.utils.flop_counter import FlopCounterMode

from nnunet_mmmsca.training.lookup import find_trainer
from nnunet_mmmsca.training.trust import require_known_network


def network_size(trainer: str, plans: dict[str, Any], configuration: str, dataset: dict[str, Any]) -> tuple[int, int]:
    """Its parameters, and the floating-point operations of its convolutions and matrix products for one patch.

    Nothing is computed or allocated, and no checkpoint is opened.
    """
    manager = PlansManager(plans)
    planned = manager.get_configuration(configuration)
    require_known_network(planned)
    channels = determine_num_input_channels(manager, planned, dataset)
    heads = manager.get_label_manager(dataset).num_segmentation_heads
    build = find_trainer(trainer).build_network_architecture
    with torch.device("meta"), torch.no_grad():
        network = build(manager, planned, channels, heads, False)
        with FlopCounterMode(display=False) as counter:
            network(torch.empty(1, channels, *planned.patch_size))
    return sum(parameter.numel() for parameter in network.parameters()), counter.get_total_flops()
