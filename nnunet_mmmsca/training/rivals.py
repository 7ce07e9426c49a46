"""The paper's rivals, on our engine with nnU-Net's data, augmentation and loss."""

from collections.abc import Callable

from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.network.plan import UNetPlan
from nnunet_mmmsca.network.rivals import bottlenecks, from_monai, segnet
from nnunet_mmmsca.training.judged import JudgedTrainer
from nnunet_mmmsca.training.settings import Settings

_FOR_TRANSFORMERS = Settings(optimizer="adamw", initial_lr=3e-4)


class RivalTrainer(JudgedTrainer):
    """Each has one output, so there is no deep supervision."""

    rival: Callable[..., nn.Module]

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        patch = configuration_manager.patch_size
        if len(patch) != 3:
            raise MMSCAError(f"{cls.__name__} serves only 3D plans, and the patch is {patch}. Use -c 3d_fullres.")
        plan = UNetPlan.from_architecture(configuration_manager.configuration["architecture"])
        return cls.rival(plan, in_channels=num_input_channels, out_channels=num_output_channels, patch=patch)

    def initialize(self) -> None:
        self.enable_deep_supervision = False
        super().initialize()

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        """nnU-Net's would switch it on after each validation."""


class UNetPlusPlusTrainer(RivalTrainer):
    rival = from_monai.UNetPlusPlus


class AttentionUNetTrainer(RivalTrainer):
    rival = staticmethod(from_monai.attention_unet)


class SegNetTrainer(RivalTrainer):
    rival = segnet.SegNet


class HCATrainer(RivalTrainer):
    rival = staticmethod(bottlenecks.hca)


class SwinUNETRTrainer(RivalTrainer):
    rival = from_monai.SwinUNETR
    defaults = _FOR_TRANSFORMERS


class TransBTSTrainer(RivalTrainer):
    rival = staticmethod(bottlenecks.transbts)
    defaults = _FOR_TRANSFORMERS
