"""The classes that `nnUNetv2_train -tr` finds."""

from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_mmmsca.network.plan import UNetPlan
from nnunet_mmmsca.network.unet import MMSCAUNet
from nnunet_mmmsca.training.engine.trainer import EngineTrainer
from nnunet_mmmsca.training.safe import SafeTrainer

__all__ = [
    "FastUNetTrainer",
    "MMSCATrainer",
    "MMSCATrainer_noGAF",
    "MMSCATrainer_noMSCA",
    "MMSCATrainer_noMSCA_noGAF",
    "StockTrainer",
]


class StockTrainer(SafeTrainer):
    """The baseline: `nnUNetTrainer`, except that it reads its schedule from the plans and saves safely."""


class FastUNetTrainer(EngineTrainer):
    """nnU-Net's own network on our engine: the control that separates architecture from engine."""


class MMSCATrainer(EngineTrainer):
    """The paper's network with nnU-Net's own recipe."""

    msca = True
    gaf = True

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        return MMSCAUNet(
            UNetPlan.from_architecture(configuration_manager.configuration["architecture"]),
            in_channels=num_input_channels,
            out_channels=num_output_channels,
            msca=cls.msca,
            gaf=cls.gaf,
            deep_supervision=enable_deep_supervision,
        )


class MMSCATrainer_noMSCA(MMSCATrainer):
    """Stems and GAF."""

    msca = False


class MMSCATrainer_noGAF(MMSCATrainer):
    """Stems and MSCA, with concatenated skips."""

    gaf = False


class MMSCATrainer_noMSCA_noGAF(MMSCATrainer):
    """Stems alone."""

    msca = False
    gaf = False
