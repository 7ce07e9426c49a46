"""What a conversion is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from nnunet_mmmsca.errors import MMSCAError

LabelMode = Literal["regions", "classes"]


SimilarNames = Literal["same-patient", "different-patients"]


@dataclass(frozen=True, kw_only=True)
class ConversionOptions:
    """`editions` and `label_maps` hold one entry for all sources or one for each, with `auto` where none is needed."""

    editions: Sequence[str] = ()
    label_maps: Sequence[str] = ()
    skip_bad: bool = False
    allow_missing: bool = False  # An absent sequence is written as zeros.
    splits: Path | Literal["paper"] | None = None
    test_fraction: float = 0
    allow_unprepared: bool = False  # Scans that have their skull, or whose sequences are not aligned.
    allow_leaks: bool = False  # A patient on both sides of a fold of `splits`.
    similar_names: SimilarNames | None = None  # Whose scans they are where names only suggest one patient.

    def __post_init__(self) -> None:
        if not 0 <= self.test_fraction < 1:
            raise MMSCAError(f"--test-fraction is at least 0 and less than 1, not {self.test_fraction}.")
        if self.similar_names not in (None, *get_args(SimilarNames)):
            raise MMSCAError(f"--similar-names is {' or '.join(get_args(SimilarNames))}, not {self.similar_names!r}.")
        if self.splits and self.test_fraction:
            raise MMSCAError("Give --splits or --test-fraction, not both: the splits already place the patients.")
