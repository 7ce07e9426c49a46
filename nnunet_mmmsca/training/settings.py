"""How to optimise and what to set aside, as a configuration in the plans states it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from nnunet_mmmsca.errors import MMSCAError

OPTIMIZERS = ("sgd", "adam", "adamw", "muon")
SET_ASIDE_FILE = "set_aside.json"  # In a fold's folder: those cases, and the final loss on them.


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The names are the keys in the plans. None leaves the choice to the trainer."""

    optimizer: str | None = None
    initial_lr: float | None = None
    patches_per_update: int | None = None  # Reached by accumulating the gradients of the planned batches.
    set_aside: float | None = None  # The share of a fold's training patients that judge the training.
    patience: int | None = None  # Epochs without a better pseudo Dice on those, after which it stops.

    def __post_init__(self) -> None:
        rules = {
            "optimizer": (f"one of {', '.join(OPTIMIZERS)}", lambda value: value in OPTIMIZERS),
            "initial_lr": ("a number above 0", lambda value: type(value) in (int, float) and 0 < value < math.inf),
            "patches_per_update": ("a whole number of at least 1", lambda value: type(value) is int and value > 0),
            "set_aside": ("a share between 0 and 1", lambda value: type(value) is float and 0 < value < 1),
            "patience": ("a whole number of at least 1", lambda value: type(value) is int and value > 0),
        }
        for name, value in self.given.items():
            if not rules[name][1](value):
                raise MMSCAError(f"{name} must be {rules[name][0]}, not {value!r}.")

    @classmethod
    def from_configuration(cls, configuration: Mapping[str, Any]) -> Settings:
        return cls(**{each.name: configuration.get(each.name) for each in fields(cls)})

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, defaults: Settings) -> Settings:
        settings = replace(defaults, **self.given)
        if settings.patience and not settings.set_aside:
            raise MMSCAError("patience needs set_aside: early stopping must not look at the fold's validation cases.")
        return settings


def no_settings_in(configuration: Mapping[str, Any], *, trainer: str) -> Settings:
    """For a trainer that would ignore them, under a results folder whose name says otherwise."""
    if given := Settings.from_configuration(configuration).given:
        raise MMSCAError(
            f"{trainer} keeps nnU-Net's own recipe, and cannot follow {', '.join(given)}. FastUNetTrainer can."
        )
    return Settings()
