"""Settings that become a configuration of their own, and a name for it that states them."""

from dataclasses import dataclass, field
from typing import Any

from nnunet_mmmsca.training.schedule import planned_seed
from nnunet_mmmsca.training.settings import Settings

_WORDS = {"optimizer": "", "initial_lr": "lr", "patches_per_update": "batch", "set_aside": "aside", "seed": "seed"}


@dataclass(frozen=True)
class Variant:
    settings: Settings = field(default_factory=Settings)
    seed: int | None = None

    def __post_init__(self) -> None:
        planned_seed(self.entries)

    @property
    def entries(self) -> dict[str, Any]:
        return self.settings.given | ({} if self.seed is None else {"seed": self.seed})

    @property
    def suffix(self) -> str:
        """Such as `_adamw_lr0.001_batch16_seed1`."""
        return "".join(f"_{_WORDS.get(key, key)}{value}" for key, value in self.entries.items())
