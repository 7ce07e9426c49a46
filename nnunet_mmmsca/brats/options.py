"""The options of a conversion."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.utils.files import as_list

LabelMode = Literal["regions", "classes"]


SimilarNames = Literal["same-patient", "different-patients"]


@dataclass(frozen=True, kw_only=True)
class ConversionOptions:
    """How to convert. `editions` and `label_maps` hold one entry, or one per source with `auto` where not needed.

    Example:
        ConversionOptions(editions=["2024-PED"], skip_bad=True, test_fraction=0.2)
    """

    editions: Sequence[str] = ()
    label_maps: Sequence[str] = ()
    skip_bad: bool = False
    allow_missing: bool = False  # An absent sequence is written as zeros.
    splits: Path | Literal["paper"] | None = None
    test_fraction: float = 0
    allow_unprepared: bool = False  # Accept scans that are not skull-stripped or not co-registered.
    allow_leaks: bool = False  # Accept a patient on both sides of a fold of `splits`.
    similar_names: SimilarNames | None = None  # How to treat cases whose names only suggest one patient.

    def __post_init__(self) -> None:
        for name in ("editions", "label_maps"):
            object.__setattr__(self, name, tuple(as_list(getattr(self, name))))
        if self.splits not in (None, "paper"):
            object.__setattr__(self, "splits", Path(self.splits))
        if not 0 <= self.test_fraction < 1:
            raise MMSCAError(f"--test-fraction is at least 0 and less than 1, not {self.test_fraction}.")
        if self.similar_names not in (None, *get_args(SimilarNames)):
            raise MMSCAError(f"--similar-names is {' or '.join(get_args(SimilarNames))}, not {self.similar_names!r}.")
        if self.splits and self.test_fraction:
            raise MMSCAError("Give --splits or --test-fraction, not both: the splits already place the patients.")
