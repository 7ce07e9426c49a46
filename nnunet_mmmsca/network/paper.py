"""MM-MSCA-AF with the paper's preprocessing and softmax inside it, where nnU-Net's predictor cannot skip them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from nnunet_mmmsca.network.plan import UNetPlan
from nnunet_mmmsca.network.unet import MMSCAUNet

SIGMA_VOXELS = 0.5
BACKGROUND = 1e-3  # Resampling leaves values this small where the scan was zero.
KNOTS, REACH = 241, 6  # The equalising curve is tabulated from −6 to 6 standard deviations.


class PaperUNet(MMSCAUNet):
    """With deep supervision on it gives class logits, for the loss. With it off it gives nnU-Net's outputs.

    nnU-Net tells a network only how many outputs it has, not what they are. So there is always one class more than
    outputs, which for regions is the background and otherwise a spare, and buffers say which classes make each output.
    They lie under `seg_layers`, which `-pretrained_weights` leaves alone.
    """

    def __init__(self, plan: UNetPlan, *, in_channels: int, out_channels: int, deep_supervision: bool = False) -> None:
        super().__init__(
            plan, in_channels=in_channels, out_channels=out_channels + 1, deep_supervision=deep_supervision
        )
        self._blurred_axes = [axis for axis, size in enumerate(plan.kernels[0], start=2) if size > 1]
        fitted = self.decoder.seg_layers
        fitted.register_buffer("curves", torch.linspace(-REACH, REACH, KNOTS).repeat(in_channels, 1))
        fitted.register_buffer("class_weights", torch.ones(out_channels + 1))
        fitted.register_buffer("sides", torch.zeros(2, out_channels, out_channels + 1))
        self.set_outputs([[value] for value in range(out_channels)], regions=False)

    def fitted(self, name: str) -> Tensor:
        return self.decoder.seg_layers.get_buffer(name)

    def set_outputs(self, outputs: Sequence[Sequence[int]], *, regions: bool) -> None:
        """A region stands against all other classes. A class stands against the spare, which the softmax cancels."""
        sides = self.fitted("sides").zero_()
        classes = {0, *(value for output in outputs for value in output)}
        for index, own in enumerate(outputs):
            sides[0, index, list(own)] = 1
            sides[1, index, list(classes - set(own)) if regions else -1] = 1

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        logits = super().forward(self.equalise(self.denoise(image.float())) * (image.abs() > BACKGROUND))
        return logits if isinstance(logits, list) else self.outputs(logits)

    def denoise(self, image: Tensor) -> Tensor:
        """A Gaussian of three taps."""
        side = 1 / (2 + math.exp(0.5 / SIGMA_VOXELS**2))
        for axis in self._blurred_axes:
            padding = [int(each == axis) for each in range(image.ndim - 1, 1, -1) for _ in range(2)]
            padded, size = functional.pad(image, padding, mode="replicate"), image.shape[axis]
            image = torch.lerp(image, (padded.narrow(axis, 0, size) + padded.narrow(axis, 2, size)) / 2, 2 * side)
        return image

    def equalise(self, image: Tensor) -> Tensor:
        """Each voxel by itself, so that no tile differs from another."""
        curves = self.fitted("curves")
        position = (image.clamp(-REACH, REACH) + REACH) * ((KNOTS - 1) / (2 * REACH))
        below = position.floor().clamp_max(KNOTS - 2)
        index = below.long() + KNOTS * torch.arange(len(curves), device=image.device).view(-1, *[1] * (image.ndim - 2))
        return torch.lerp(curves.flatten()[index], curves.flatten()[index + 1], position - below)

    def fit_curves(self, values: Sequence[Tensor]) -> None:
        """From each channel's denoised values within the brain, to a uniform distribution of variance 1."""
        for curve, own in zip(self.fitted("curves"), values, strict=True):
            knots = torch.linspace(-REACH, REACH, KNOTS, device=own.device)
            curve.copy_((torch.searchsorted(own.sort().values, knots) / max(1, len(own)) - 0.5) * math.sqrt(12))

    def outputs(self, logits: Tensor) -> Tensor:
        """For a region, the logit of its classes' summed probability."""
        logits, shape = logits.float(), (-1, *[1] * (logits.ndim - 2))
        inside, outside = (
            torch.stack([(logits + members.view(shape)).logsumexp(dim=1) for members in side], dim=1)
            for side in self.fitted("sides").log()
        )
        return inside - outside
