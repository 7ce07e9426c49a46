"""Faster replacements for the planned layers, which compute the same from the same weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_mmmsca.training import upstream


def channels_last(ndim: int) -> torch.memory_format:
    return torch.channels_last if ndim == 4 else torch.channels_last_3d


class _LayoutKeepingNorm(upstream.InstanceNormNd):
    """InstanceNorm that stays channels-last. torch's copies to the default layout, and convolutions copy it back."""

    def forward(self, features: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self._fusable(features)
        if features.is_contiguous() or not features.is_contiguous(memory_format=channels_last(features.ndim)):
            return super().forward(features)
        # Batch norm has channels-last kernels, and on one sample it is instance norm.
        norm = functional.batch_norm
        return torch.cat(
            [norm(one, None, None, self.weight, self.bias, True, eps=self.eps) for one in features.split(1)]
        )

    def _fusable(self, features: Tensor) -> Tensor:
        values, shape = features.float(), (-1, *[1] * (features.ndim - 2))
        variance, mean = torch.var_mean(values, tuple(range(2, features.ndim)), correction=0, keepdim=True)
        weight, bias = (self.weight.view(shape), self.bias.view(shape)) if self.affine else (1, 0)
        return ((values - mean) * (weight * (variance + self.eps).rsqrt()) + bias).to(features.dtype)


class _InstanceNorm2d(_LayoutKeepingNorm, nn.InstanceNorm2d):
    pass


class _InstanceNorm3d(_LayoutKeepingNorm, nn.InstanceNorm3d):
    pass


class _ThinInFloat32(upstream.ConvNd):
    """A float32 fallback: in torch 2.14, oneDNN's bfloat16 weight gradients are wrong for a map 2 voxels deep."""

    def forward(self, features: Tensor) -> Tensor:
        strides = [1] * len(self.stride) if self.transposed else self.stride
        thin = any(size <= 2 * stride for size, stride in zip(features.shape[2:], strides, strict=True))
        if not (thin and torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")):
            return super().forward(features)
        with torch.autocast("cpu", enabled=False):
            return super().forward(features.float()).bfloat16()


class _Conv2d(_ThinInFloat32, nn.Conv2d):
    pass


class _ConvTranspose2d(_ThinInFloat32, nn.ConvTranspose2d):  # type: ignore[misc]
    pass


class _ConvTranspose3d(_ThinInFloat32, nn.ConvTranspose3d):  # type: ignore[misc]
    pass


class _Conv3d(_ThinInFloat32, nn.Conv3d):
    """Conv3d that forces oneDNN: for one small float32 patch, as in the sliding window, torch picks a slower kernel."""

    def forward(self, features: Tensor) -> Tensor:
        if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return super().forward(features)
        options = (self.padding, self.stride, self.dilation, self.groups)
        return torch.ops.aten.mkldnn_convolution(features, self.weight, self.bias, *options)


def use_faster_layers(network: nn.Module, device: torch.device) -> None:
    """Swap in the faster layers. Only classes change, so names and weights stay those of the planned network."""
    norms: dict[type, type[nn.Module]] = {nn.InstanceNorm2d: _InstanceNorm2d, nn.InstanceNorm3d: _InstanceNorm3d}
    convs: dict[type, type[nn.Module]] = {
        nn.Conv2d: _Conv2d,
        nn.Conv3d: _Conv3d,
        nn.ConvTranspose2d: _ConvTranspose2d,
        nn.ConvTranspose3d: _ConvTranspose3d,
    }
    onednn = device.type == "cpu" and torch.backends.mkldnn.is_available()
    for layer in network.modules():
        if type(layer) in norms and not layer.track_running_stats:
            layer.__class__ = norms[type(layer)]
        elif onednn and type(layer) in convs and layer.padding_mode == "zeros":
            layer.__class__ = convs[type(layer)]
