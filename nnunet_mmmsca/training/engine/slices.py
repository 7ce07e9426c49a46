"""nnU-Net's augmentation of a whole batch of 2D patches at once.

A batch has about a hundred of them, so transforming each by itself would leave a GPU waiting for kernel launches.
The parameters are drawn patch by patch, as in `augmentation.py`. Each transform then takes all its planes together.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.contrast import ContrastTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
from torch import Tensor
from torch.nn import functional

from nnunet_mmmsca.training import upstream
from nnunet_mmmsca.training.engine.augmentation import (
    OUTSIDE,
    STOCK_TRANSFORMS,
    Augmentation,
    PatchLocation,
    likeliest_label,
    sample_grid,
)
from nnunet_mmmsca.utils.files import JsonObject

_EPSILON = 1e-7


def covers(augmentation: Augmentation) -> bool:
    return all(type(transform) in STOCK_TRANSFORMS for transform in augmentation.transforms)


def resample_slices(
    boxes: Sequence[tuple[Tensor, Tensor]],
    locations: Sequence[PatchLocation],
    values: Sequence[int],
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Return the batch's images and labels. The boxes are stacked into one volume, and a patch is a slice of that."""
    shape = (len(boxes), *np.max([labels.shape[2:] for _, labels in boxes], axis=0).tolist())
    stack = functools.partial(torch.empty, pin_memory=device.type == "cuda")
    images = stack((len(boxes[0][0]), *shape), dtype=boxes[0][0].dtype).zero_()
    labels = stack((1, *shape), dtype=torch.int16).fill_(OUTSIDE)
    affines = np.zeros((len(boxes), 3, 3))  # From a pixel's (y, x, 1) to the volume's (z, y, x).
    for index, (box, location) in enumerate(zip(boxes, locations, strict=True)):
        for volume, content in zip((images, labels), box, strict=True):
            volume[:, index : index + 1, : content.shape[2], : content.shape[3]] = content
        affines[index, 1:, :2] = np.eye(2) if location.matrix is None else location.matrix[1:, 1:]
        affines[index, :, 2] = (index, *location.origin[1:])
    affines[..., 2] += (1 - np.array(shape)) / 2
    rows, columns, offsets = _on(device, (2 * affines / np.array(shape)[:, None])[:, None, None, ::-1]).unbind(-1)
    y, x = (torch.arange(size, device=device)[:, None] for size in locations[0].patch[1:])
    grid = rows * y[:, None] + (columns * x + offsets)
    images, labels = (each.to(device, non_blocking=True) for each in (images, labels))
    patches = sample_grid(images.float(), grid), likeliest_label(labels, grid, values)
    return patches[0].transpose(0, 1).contiguous(), patches[1].transpose(0, 1)


def augment_slices(images: Tensor, labels: Tensor, augmentation: Augmentation) -> tuple[Tensor, Tensor]:
    placeholder, channels = torch.empty(()).expand(images.shape[1:]), images.shape[1]
    drawn: list[dict[int, JsonObject]] = [{} for _ in augmentation.per_sample]
    for patch in range(len(images)):
        for step, transform, chosen in zip(augmentation.per_sample, augmentation.transforms, drawn, strict=True):
            if step is transform or step.get_parameters()["apply_transform"]:
                chosen[patch] = transform.get_parameters(image=placeholder)
    for transform, chosen in zip(augmentation.transforms, drawn, strict=True):
        if isinstance(transform, MirrorTransform):
            for axis in transform.allowed_axes:
                flipped = [axis in chosen.get(patch, {}).get("axes", ()) for patch in range(len(images))]
                where = _on(images.device, flipped).view(-1, 1, 1, 1) > 0
                images, labels = (torch.where(where, each.flip(2 + axis), each) for each in (images, labels))
            continue
        chosen = {patch: parameters for patch, parameters in chosen.items() if len(_channels(parameters))}
        if indices := [patch * channels + each for patch in chosen for each in _channels(chosen[patch])]:
            planes, where = (
                images.view(-1, *images.shape[2:]),
                torch.tensor(indices).to(images.device, non_blocking=True),
            )
            planes[where] = _TRANSFORMS[type(transform)](planes[where], list(chosen.values()), transform)
    return images, labels


def _channels(parameters: JsonObject) -> list[int]:
    chosen = torch.as_tensor(parameters.get("apply_to_channel", parameters.get("apply_idx")))
    return (chosen.nonzero().flatten() if chosen.dtype == torch.bool else chosen).tolist()


def _on(device: torch.device, values: object) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32)).to(device, non_blocking=True)


def _per_plane(planes: Tensor, drawn: Sequence[JsonObject], key: str) -> Tensor:
    """Return a parameter for each plane. One that is synchronised has a single value for all of a patch's channels."""
    values = [np.broadcast_to(np.asarray(each[key], np.float32), len(_channels(each))) for each in drawn]
    return _on(planes.device, np.concatenate(values)).view(-1, 1, 1)


def _range(planes: Tensor) -> tuple[Tensor, Tensor]:
    return planes.amin((1, 2), keepdim=True), planes.amax((1, 2), keepdim=True)


def _noise(planes: Tensor, drawn: Sequence[JsonObject], _: BasicTransform) -> Tensor:
    return planes.addcmul(torch.randn_like(planes), _per_plane(planes, drawn, "sigmas"))


def _brightness(planes: Tensor, drawn: Sequence[JsonObject], _: BasicTransform) -> Tensor:
    return planes * _per_plane(planes, drawn, "multipliers")


def _contrast(planes: Tensor, drawn: Sequence[JsonObject], transform: BasicTransform) -> Tensor:
    stretched = planes.mean((1, 2), keepdim=True).lerp(planes, _per_plane(planes, drawn, "multipliers"))
    return stretched.clamp(*_range(planes)) if transform.preserve_range else stretched


def _gamma(planes: Tensor, drawn: Sequence[JsonObject], _: BasicTransform) -> Tensor:
    sign = 1 - 2 * _per_plane(planes, drawn, "invert_image")
    low, high = _range(planes := planes * sign)
    curved = ((planes - low) / (high - low).clamp_min(_EPSILON)) ** _per_plane(planes, drawn, "gamma") * (
        high - low
    ) + low
    (std, mean), (new_std, new_mean) = (torch.std_mean(each, (1, 2), keepdim=True) for each in (planes, curved))
    retained = (curved - new_mean) * (std / new_std.clamp_min(_EPSILON)) + mean
    return curved.lerp(retained, _per_plane(planes, drawn, "retain_stats")) * sign


def _blur(planes: Tensor, drawn: Sequence[JsonObject], _: BasicTransform) -> Tensor:
    for axis in (1, 2):
        kernels = [upstream.gaussian_kernel(sigmas[axis - 1]) for each in drawn for sigmas in each["sigmas"]]
        reach = max(map(len, kernels)) // 2
        weights = _on(planes.device, [np.pad(kernel, reach - len(kernel) // 2) for kernel in kernels])
        padded = functional.pad(planes, (0, 0, reach, reach) if axis == 1 else (reach, reach, 0, 0), mode="reflect")
        planes = (padded.unfold(axis, 2 * reach + 1, 1) * weights[:, None, None]).sum(dim=-1)
    return planes


def _low_resolution(planes: Tensor, drawn: Sequence[JsonObject], _: BasicTransform) -> Tensor:
    scales = torch.cat([each["scales"] for each in drawn]).T.tolist()
    rows, columns = (
        torch.stack([_down_and_up(size, round(size * scale), planes.device) for scale in along])
        for size, along in zip(planes.shape[1:], scales, strict=True)
    )
    return rows.mT @ planes @ columns


@functools.lru_cache(maxsize=512)
def _down_and_up(size: int, smaller: int, device: torch.device) -> Tensor:
    """Return the matrix that shrinks a row by taking the nearest pixels, and enlarges it again linearly."""
    shrunk = functional.interpolate(torch.eye(size)[None], smaller, mode="nearest-exact")
    return functional.interpolate(shrunk, size, mode="linear")[0].to(device, non_blocking=True)


_TRANSFORMS: dict[type, Callable[[Tensor, Sequence[JsonObject], BasicTransform], Tensor]] = {
    GaussianNoiseTransform: _noise,
    GaussianBlurTransform: _blur,
    MultiplicativeBrightnessTransform: _brightness,
    ContrastTransform: _contrast,
    SimulateLowResolutionTransform: _low_resolution,
    GammaTransform: _gamma,
}
