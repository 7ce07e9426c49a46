"""Run settings, training schedules and size presets: their entries in the plans, and their configuration names."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.utils.files import JsonObject

BEST_OF = "_bestof"  # In the name of a model whose folds are the winners of a grid.
OPTIMIZERS = ("sgd", "adam", "adamw", "muon")


RECIPE_SETTINGS = ("optimizer", "initial_lr", "patches_per_update", "set_aside", "patience")  # Only on the engine.
_WORD_IN_NAME = {  # Any other setting appears under its own name.
    "optimizer": "",
    "initial_lr": "lr",
    "patches_per_update": "batch",
    "set_aside": "aside",
    "label_fraction": "labels",
    "pretrains": "for",
}
_VALUE_IN_NAME = {"label_fraction": r"[\d.]+", "pretrained": "", "seed": r"\d+$"}
_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "optimizer": (f"one of {', '.join(OPTIMIZERS)}", lambda value: value in OPTIMIZERS),
    "initial_lr": ("a number above 0", lambda value: type(value) in (int, float) and 0 < value < math.inf),
    "patches_per_update": ("a whole number of at least 1", lambda value: type(value) is int and value > 0),
    "set_aside": ("a share between 0 and 1", lambda value: type(value) is float and 0 < value < 1),
    "patience": ("a whole number of at least 1", lambda value: type(value) is int and value > 0),
    "label_fraction": ("above 0 and at most 1, such as 0.1", lambda value: type(value) is float and 0 < value < 1),
    "seed": ("a whole number of at least 0", lambda value: type(value) is int and value >= 0),
}


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The settings of one training. Each field's name is its key in the plans. None leaves it to the trainer.

    Attributes:
        patches_per_update: The batch size, reached by accumulating the gradients of the planned batches.
        set_aside: The share of a fold's training patients that validate each epoch, in place of its validation cases.
        patience: The epochs without a better pseudo Dice on those patients, after which training stops.
        label_fraction: The share of a fold's training patients that it trains on.
        pretrained: Whether it starts from pre-trained weights.
        pretrains: For a pre-training, the trainer whose network is pre-trained.
    """

    optimizer: str | None = None
    initial_lr: float | None = None
    patches_per_update: int | None = None
    set_aside: float | None = None
    patience: int | None = None
    label_fraction: float = 1
    pretrained: bool = False
    pretrains: str | None = None
    seed: int | None = None  # It comes last in a name, so that a report finds the repetitions of a model.

    def __post_init__(self) -> None:
        entries = self.to_plans()
        for name, (rule, holds) in _RULES.items():
            if name in entries and not holds(entries[name]):
                raise MMSCAError(f"{name} must be {rule}, not {entries[name]!r}.")

    @classmethod
    def from_plans(cls, configuration: JsonObject) -> RunConfig:
        return cls(**{each.name: configuration[each.name] for each in fields(cls) if each.name in configuration})

    def to_plans(self) -> JsonObject:
        """Return the entries that differ from the defaults."""
        return {name: value for name, value in vars(self).items() if value != getattr(RunConfig, name)}

    @property
    def suffix(self) -> str:
        """The ending of a configuration's name, such as `_adamw_lr0.001_seed1` or `_labels0.1_pretrained`."""
        return "".join(
            f"_{_WORD_IN_NAME.get(name, name)}{'' if value is True else value}"
            for name, value in self.to_plans().items()
        )

    @staticmethod
    def strip_suffix(name: str, *settings: str) -> str:
        """Remove from a name what `label_fraction`, `pretrained` or `seed` added to it."""
        for setting in settings:
            name = re.sub(f"_{_WORD_IN_NAME.get(setting, setting)}{_VALUE_IN_NAME[setting]}", "", name)
        return name

    def without_recipe(self) -> RunConfig:
        """Return the settings that a trainer with nnU-Net's own recipe can follow."""
        return self.from_plans({name: value for name, value in vars(self).items() if name not in RECIPE_SETTINGS})

    def with_defaults(self, defaults: RunConfig) -> RunConfig:
        config = replace(defaults, **self.to_plans())
        if config.patience and not config.set_aside:
            raise MMSCAError("patience needs set_aside: early stopping must not look at the fold's validation cases.")
        return config


@dataclass(frozen=True)
class Schedule:
    """The length of a training. Field names (also the keys in the plans) and defaults are `nnUNetTrainer`'s."""

    num_epochs: int = 1000
    num_iterations_per_epoch: int = 250
    num_val_iterations_per_epoch: int = 50

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is not int or value < 1:
                raise MMSCAError(f"{name} must be a whole number of at least 1, not {value!r}.")

    @classmethod
    def from_plans(cls, configuration: JsonObject) -> Schedule:
        return cls(**{each.name: configuration[each.name] for each in fields(cls) if each.name in configuration})

    def for_trainer(self, trainer: object) -> Schedule:
        """Scale to the trainer's `share_of_steps`. With `max_epochs`, take about as many steps in longer epochs."""
        share = getattr(trainer, "share_of_steps", 1)
        epochs = min(math.ceil(share * self.num_epochs), getattr(trainer, "max_epochs", self.num_epochs))
        steps = share * self.steps / epochs
        return replace(
            self, num_epochs=epochs, num_iterations_per_epoch=round(steps) if share == 1 else max(1, int(steps))
        )

    @property
    def steps(self) -> int:
        return self.num_epochs * self.num_iterations_per_epoch


def named_schedule(trainer: str) -> dict[str, int]:
    """Return the schedule that a trainer's name states, such as `_100epochs`, without building the trainer."""
    return {"num_epochs": int(match[1])} if (match := re.search(r"_(\d+)epochs?(?![a-z])", trainer)) else {}


def require_one_schedule(trainer: str, own: Mapping[str, int], configuration: JsonObject) -> None:
    for key, value in own.items():
        if configuration.get(key, value) != value:
            raise MMSCAError(
                f"{trainer} sets {key} to {value}, but the configuration sets it to {configuration[key]}. "
                "Use a trainer without a schedule of its own, such as StockTrainer, and give --epochs."
            )


@dataclass(frozen=True)
class Preset:
    """Upper limits for a scaled-down configuration. A plan that is already smaller keeps its own values."""

    patch: int
    widths: tuple[int, ...]
    schedule: Schedule
    finest_spacing_mm: float = 2.0


PRESETS = {
    "small": Preset(patch=40, widths=(16, 32, 64, 128), schedule=Schedule(18, 100, 5)),
    "tiny": Preset(patch=16, widths=(8, 16, 32), schedule=Schedule(3, 100, 2), finest_spacing_mm=4.0),
}


def scaled_name(parent: str, *, preset: str | None, epochs: int | None) -> str:
    """Return a name such as `3d_fullres_small_20epochs`, so that two settings never share a results folder."""
    if preset and epochs == PRESETS[preset].schedule.num_epochs:
        epochs = None
    return "_".join(part for part in (parent, preset, epochs and f"{epochs}epochs") if part)


def derive_configuration(parent: str, planned: JsonObject, *, preset: str | None, epochs: int | None) -> JsonObject:
    """Return the child's entry in the plans. `planned` is the parent configuration with its inheritance resolved."""
    child: JsonObject = {"inherits_from": parent}
    if preset:
        limits = PRESETS[preset]
        child |= vars(limits.schedule) | _smaller_network(planned, limits) | _coarser_voxels(planned, limits)
    return child | ({"num_epochs": epochs} if epochs else {})


def _smaller_network(planned: JsonObject, preset: Preset) -> JsonObject:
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


def _coarser_voxels(planned: JsonObject, preset: Preset) -> JsonObject:
    """Return a coarser spacing: at 1 mm a small patch sees little of the brain, and a scan needs hundreds of tiles."""
    spacing = [max(size, preset.finest_spacing_mm) for size in planned["spacing"]]
    if spacing == planned["spacing"]:
        return {}
    shape = zip(planned["median_image_size_in_voxels"], planned["spacing"], spacing, strict=True)
    return {
        "spacing": spacing,
        "median_image_size_in_voxels": [round(voxels * old / new) for voxels, old, new in shape],
        "data_identifier": f"{planned['data_identifier']}_{preset.finest_spacing_mm:g}mm",
    }
