"""Settings that become a configuration of their own, and a name for it that states them."""

from dataclasses import dataclass, field
from typing import Any

from nnunet_mmmsca.training.schedule import planned_label_fraction, planned_seed
from nnunet_mmmsca.training.settings import Settings

_WORDS = {
    "optimizer": "",
    "initial_lr": "lr",
    "patches_per_update": "batch",
    "set_aside": "aside",
    "label_fraction": "labels",
    "pretrains": "for",
}


@dataclass(frozen=True)
class Variant:
    settings: Settings = field(default_factory=Settings)
    seed: int | None = None
    label_fraction: float = 1
    pretrained: bool = False
    pretrains: str | None = None  # For a pre-training: the trainer whose network it is.

    def __post_init__(self) -> None:
        planned_seed(self.entries)
        planned_label_fraction(self.entries)

    @property
    def entries(self) -> dict[str, Any]:
        """The seed is last, so that a report finds the repetitions of a model by their names."""
        own = {key: getattr(self, key) for key in ("label_fraction", "pretrained", "pretrains", "seed")}
        return self.settings.given | {key: value for key, value in own.items() if value != getattr(Variant, key)}

    @property
    def suffix(self) -> str:
        """Such as `_adamw_lr0.001_batch16_seed1` or `_labels0.1_pretrained`."""
        return "".join(
            f"_{_WORDS.get(key, key)}{'' if value is True else value}" for key, value in self.entries.items()
        )
