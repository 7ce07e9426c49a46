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
KNOTS, CURVE_RANGE_SD = 241, 6  # The equalising curve is tabulated from −6 to 6 standard deviations.


class PaperUNet(MMSCAUNet):
    """A U-Net that returns class logits for the loss with deep supervision on, and nnU-Net's outputs with it off.

    nnU-Net tells a network only how many outputs it has, not what they are. So there is always one class more than
    outputs, which for regions is the background and otherwise a spare, and buffers say which classes make each output.
    They are stored under `seg_layers`, which `-pretrained_weights` does not load.
    """

    def __init__(self, plan: UNetPlan, *, in_channels: int, out_channels: int, deep_supervision: bool = False) -> None:
        super().__init__(
            plan, in_channels=in_channels, out_channels=out_channels + 1, deep_supervision=deep_supervision
        )
        self._blurred_axes = [axis for axis, size in enumerate(plan.kernels[0], start=2) if size > 1]
        fitted = self.decoder.seg_layers
        fitted.register_buffer("curves", torch.linspace(-CURVE_RANGE_SD, CURVE_RANGE_SD, KNOTS).repeat(in_channels, 1))
        fitted.register_buffer("class_weights", torch.ones(out_channels + 1))
        fitted.register_buffer("sides", torch.zeros(2, out_channels, out_channels + 1))
        self.set_outputs([[value] for value in range(out_channels)], regions=False)

    def fitted(self, name: str) -> Tensor:
        return self.decoder.seg_layers.get_buffer(name)

    def set_outputs(self, outputs: Sequence[Sequence[int]], *, regions: bool) -> None:
        """Contrast a region with all other classes, or a class with the spare one, which the softmax cancels."""
        sides = self.fitted("sides").zero_()
        classes = {0, *(value for output in outputs for value in output)}
        for index, members in enumerate(outputs):
            sides[0, index, list(members)] = 1
            sides[1, index, list(classes - set(members)) if regions else -1] = 1

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        logits = super().forward(self.equalise(self.denoise(image.float())) * (image.abs() > BACKGROUND))
        return logits if isinstance(logits, list) else self.outputs(logits)

    def denoise(self, image: Tensor) -> Tensor:
        """Smooth the image with a three-tap Gaussian kernel."""
        weight = 1 / (2 + math.exp(0.5 / SIGMA_VOXELS**2))
        for axis in self._blurred_axes:
            padding = [int(each == axis) for each in range(image.ndim - 1, 1, -1) for _ in range(2)]
            padded, size = functional.pad(image, padding, mode="replicate"), image.shape[axis]
            image = torch.lerp(image, (padded.narrow(axis, 0, size) + padded.narrow(axis, 2, size)) / 2, 2 * weight)
        return image

    def equalise(self, image: Tensor) -> Tensor:
        """Apply the equalising curves voxel by voxel, so that the result does not depend on the tile."""
        curves = self.fitted("curves")
        position = (image.clamp(-CURVE_RANGE_SD, CURVE_RANGE_SD) + CURVE_RANGE_SD) * (
            (KNOTS - 1) / (2 * CURVE_RANGE_SD)
        )
        below = position.floor().clamp_max(KNOTS - 2)
        index = below.long() + KNOTS * torch.arange(len(curves), device=image.device).view(-1, *[1] * (image.ndim - 2))
        return torch.lerp(curves.flatten()[index], curves.flatten()[index + 1], position - below)

    def fit_curves(self, values: Sequence[Tensor]) -> None:
        """Fit curves that map each channel's denoised brain intensities to a uniform distribution of variance 1."""
        for curve, voxels in zip(self.fitted("curves"), values, strict=True):
            knots = torch.linspace(-CURVE_RANGE_SD, CURVE_RANGE_SD, KNOTS, device=voxels.device)
            curve.copy_((torch.searchsorted(voxels.sort().values, knots) / max(1, len(voxels)) - 0.5) * math.sqrt(12))

    def outputs(self, logits: Tensor) -> Tensor:
        """Convert class logits to nnU-Net's outputs. A region's is the logit of its classes' summed probability.

        A weighted cross-entropy learns each class's probability times its weight, so the weights are divided out.
        """
        shape = (-1, *[1] * (logits.ndim - 2))
        logits = logits.float() - self.fitted("class_weights").log().view(shape)
        inside, outside = (
            torch.stack([(logits + members.view(shape)).logsumexp(dim=1) for members in membership], dim=1)
            for membership in self.fitted("sides").log()
        )
        return inside - outside
