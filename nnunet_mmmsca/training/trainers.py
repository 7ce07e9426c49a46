"""The classes that `nnUNetv2_train -tr` finds."""

from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_mmmsca.network.plan import UNetPlan
from nnunet_mmmsca.network.unet import MMSCAUNet
from nnunet_mmmsca.training.judged import JudgedTrainer
from nnunet_mmmsca.training.paper import MMSCATrainer_paper
from nnunet_mmmsca.training.rivals import (
    AttentionUNetTrainer,
    HCATrainer,
    SegNetTrainer,
    SwinUNETRTrainer,
    TransBTSTrainer,
    UNetPlusPlusTrainer,
)
from nnunet_mmmsca.training.robust import DroppingTrainer
from nnunet_mmmsca.training.safe import SafeTrainer
from nnunet_mmmsca.training.settings import Settings

__all__ = [
    "AttentionUNetTrainer",
    "FastUNetTrainer",
    "HCATrainer",
    "MMSCATrainer",
    "MMSCATrainer_fast",
    "MMSCATrainer_noGAF",
    "MMSCATrainer_noMSCA",
    "MMSCATrainer_noMSCA_noGAF",
    "MMSCATrainer_paper",
    "MMSCATrainer_robust",
    "SegNetTrainer",
    "StockTrainer",
    "SwinUNETRTrainer",
    "TransBTSTrainer",
    "UNetPlusPlusTrainer",
]


class StockTrainer(SafeTrainer):
    """The baseline: `nnUNetTrainer`, except that it reads its schedule from the plans and saves safely."""


class FastUNetTrainer(JudgedTrainer):
    """nnU-Net's own network on our engine: the control that separates architecture from engine."""


class MMSCATrainer(JudgedTrainer):
    """The paper's network with nnU-Net's own recipe."""

    msca = True
    gaf = True
    stand_ins = False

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
            stand_ins=cls.stand_ins,
            deep_supervision=enable_deep_supervision,
        )


class MMSCATrainer_fast(MMSCATrainer):
    """The paper's network, trained with Muon for a quarter of the configuration's steps."""

    defaults = Settings(optimizer="muon")
    share_of_steps = 0.25


class MMSCATrainer_robust(DroppingTrainer, MMSCATrainer):
    """Segments from any of the sequences that it is given."""

    stand_ins = True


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
