"""Configurations derived from a planned one. Every model in a study trains on the same one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nnunet_mmmsca.training.schedule import Schedule


@dataclass(frozen=True)
class Preset:
    """Upper limits: a plan that is already smaller keeps its own values."""

    patch: int
    widths: tuple[int, ...]
    schedule: Schedule
    finest_spacing_mm: float = 2.0


PRESETS = {
    "small": Preset(patch=40, widths=(16, 32, 64, 128), schedule=Schedule(18, 100, 5)),
    "tiny": Preset(patch=16, widths=(8, 16, 32), schedule=Schedule(3, 100, 2), finest_spacing_mm=4.0),
}


def configuration_name(parent: str, *, preset: str | None, epochs: int | None) -> str:
    """Names the results folder, so two settings never overwrite each other: `3d_fullres_small_20epochs`."""
    if preset and epochs == PRESETS[preset].schedule.num_epochs:
        epochs = None
    return "_".join(part for part in (parent, preset, epochs and f"{epochs}epochs") if part)


def derive(parent: str, planned: Mapping[str, Any], *, preset: str | None, epochs: int | None) -> dict[str, Any]:
    """The entry for the plans. `planned` is the parent configuration with its own inheritance resolved."""
    child: dict[str, Any] = {"inherits_from": parent}
    if preset:
        limits = PRESETS[preset]
        child |= vars(limits.schedule) | _smaller_network(planned, limits) | _coarser_voxels(planned, limits)
    return child | ({"num_epochs": epochs} if epochs else {})


def _smaller_network(planned: Mapping[str, Any], preset: Preset) -> dict[str, Any]:
    options = dict(planned["architecture"]["arch_kwargs"])
    widths = [min(pair) for pair in zip(options["features_per_stage"], preset.widths, strict=False)]
    stages = len(widths)
    for key in options.keys() & {"kernel_sizes", "strides", "n_conv_per_stage", "n_blocks_per_stage"}:
        options[key] = options[key][:stages]
    options["n_conv_per_stage_decoder"] = options["n_conv_per_stage_decoder"][-(stages - 1) :]
    options |= {"n_stages": stages, "features_per_stage": widths}
    multiples = [math.prod(strides) for strides in zip(*options["strides"], strict=True)]
    sizes = [min(size, preset.patch) for size in planned["patch_size"]]
    return {
        "architecture": planned["architecture"] | {"arch_kwargs": options},
        "patch_size": [size - size % multiple for size, multiple in zip(sizes, multiples, strict=True)],
        "batch_size": min(planned["batch_size"], 2 if len(sizes) == 3 else 16),
        # nnU-Net plans this too when a patch is a small part of the image. Many patches then hold no tumour,
        # and Dice per patch does not penalise false positives in those.
        "batch_dice": True,
    }


def _coarser_voxels(planned: Mapping[str, Any], preset: Preset) -> dict[str, Any]:
    """At 1 mm a small patch would see little of the brain, and a scan would need hundreds of tiles."""
    spacing = [max(size, preset.finest_spacing_mm) for size in planned["spacing"]]
    if spacing == planned["spacing"]:
        return {}
    shape = zip(planned["median_image_size_in_voxels"], planned["spacing"], spacing, strict=True)
    return {
        "spacing": spacing,
        "median_image_size_in_voxels": [round(voxels * old / new) for voxels, old, new in shape],
        "data_identifier": f"{planned['data_identifier']}_{preset.finest_spacing_mm:g}mm",
    }
