"""The length, the seed and the share of the labels of a training, as a configuration in the plans states them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from nnunet_mmmsca.errors import MMSCAError


@dataclass(frozen=True)
class Schedule:
    """The names, used as keys in the plans too, and the defaults are those of `nnUNetTrainer`'s attributes."""

    num_epochs: int = 1000
    num_iterations_per_epoch: int = 250
    num_val_iterations_per_epoch: int = 50

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is not int or value < 1:
                raise MMSCAError(f"{name} must be a whole number of at least 1, not {value!r}.")

    @classmethod
    def from_configuration(cls, configuration: Mapping[str, Any]) -> Schedule:
        return cls(**{each.name: configuration[each.name] for each in fields(cls) if each.name in configuration})

    def for_trainer(self, trainer: Any) -> Schedule:
        """A trainer may take a `share_of_steps`. One with `most_epochs` takes about as many, in longer epochs."""
        share = getattr(trainer, "share_of_steps", 1)
        epochs = min(math.ceil(share * self.num_epochs), getattr(trainer, "most_epochs", self.num_epochs))
        steps = share * self.steps / epochs
        return replace(
            self, num_epochs=epochs, num_iterations_per_epoch=round(steps) if share == 1 else max(1, int(steps))
        )

    @property
    def steps(self) -> int:
        return self.num_epochs * self.num_iterations_per_epoch


def follow_planned_schedule(trainer: Any) -> None:
    """Give any nnU-Net trainer the schedule in its configuration. Call this before it is initialised.

    A trainer such as `nnUNetTrainer_100epochs` keeps what it has set itself.
    """
    configuration = trainer.configuration_manager.configuration
    planned = vars(Schedule.from_configuration(configuration).for_trainer(trainer))
    own = {
        key: value for key in planned if (value := getattr(trainer, key)) not in (getattr(Schedule, key), planned[key])
    }
    require_one_schedule(type(trainer).__name__, own, configuration)
    for name, value in (planned | own).items():
        setattr(trainer, name, value)


def named_schedule(trainer: str) -> dict[str, int]:
    """What the name of a trainer promises, which is known before it is made."""
    return {"num_epochs": int(match[1])} if (match := re.search(r"_(\d+)epochs?(?![a-z])", trainer)) else {}


def require_one_schedule(trainer: str, own: Mapping[str, int], configuration: Mapping[str, Any]) -> None:
    for key, value in own.items():
        if configuration.get(key, value) != value:
            raise MMSCAError(
                f"{trainer} sets {key} to {value}, but the configuration sets it to {configuration[key]}. "
                "Use a trainer without a schedule of its own, such as StockTrainer, and give --epochs."
            )


def planned_seed(configuration: Mapping[str, Any]) -> int | None:
    seed = configuration.get("seed")
    if seed is not None and (type(seed) is not int or seed < 0):
        raise MMSCAError(f"seed must be a whole number of at least 0, not {seed!r}.")
    return seed


def planned_label_fraction(configuration: Mapping[str, Any]) -> float:
    share = configuration.get("label_fraction", 1)
    if type(share) not in (int, float) or not 0 < share <= 1:
        raise MMSCAError(f"label_fraction must be above 0 and at most 1, such as 0.1, not {share!r}.")
    return share
