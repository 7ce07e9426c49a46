"""The settings of BraTS's official scorers, by year and task."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class ScoringRule:
    """How lesions are found and matched, and how surfaces are compared. The defaults are those of 2023's glioma.

    Attributes:
        dilations: Reference components that touch after this many dilations are one lesion.
        ignored_up_to: The volume in mm³ up to which a reference lesion is left out.
        penalty: The HD95 of a missed or false lesion. None is the diagonal of the volume, in voxels.
        prediction_filter: If set, predicted components are merged too, and dropped up to `ignored_up_to` in this unit.
        counts_false_lesions: Whether they enter a case's mean.
        surfaces: Whether HD95 and surface Dice weigh surface elements by "area", or count border "voxels". With
            "both", HD95 goes by area and surface Dice by voxels.
        one_to_one: Whether each lesion has at most one match. A region absent from both masks then has no score.
        large_from: With `one_to_one`, the mm³ from which a lesion enters the mean. None averages the matched ones.
        scores_tissues: Whether necrosis and oedema get surface and lesion-wise scores too.
        joined_by: For a region, the other regions whose lesions join those of its own that they touch.
        exceptions: Other settings for some regions.
    """

    name: str
    dilations: int = 3
    ignored_up_to: float = 50
    penalty: float | None = 374
    prediction_filter: Literal["voxels", "mm3"] | None = None
    counts_false_lesions: bool = True
    surfaces: Literal["area", "voxels", "both"] = "area"
    one_to_one: bool = False
    large_from: float | None = None
    scores_tissues: bool = False
    joined_by: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    exceptions: Mapping[str, Mapping[str, int]] = field(default_factory=dict)

    def for_region(self, region: str) -> ScoringRule:
        return replace(self, **self.exceptions.get(region, {}))  # type: ignore[arg-type]

    @property
    def max_dilations(self) -> int:
        return max(self.for_region(region).dilations for region in ("", *self.exceptions))

    @property
    def penalty_text(self) -> str:
        return f"{self.penalty:g}" if self.penalty else "the volume's diagonal"

    @property
    def summary(self) -> str:
        """A sentence on its lesion-wise means, for a report."""
        if self.one_to_one and self.large_from is None:
            return "lesions match one to one, and the means are over the matched ones"
        counted = "missed or false" if self.counts_false_lesions else "missed"
        size = f" of at least {self.large_from:g} mm³ if missed" if self.large_from else ""
        return f"every {counted} lesion{size} counts Dice 0 and HD95 {self.penalty_text}"


GLIOMA_2023 = ScoringRule(name="2023-GLI")
_2024 = ScoringRule(name="2024", prediction_filter="voxels", surfaces="both")
_2026 = ScoringRule(name="2026", dilations=0, penalty=373, surfaces="voxels", one_to_one=True)
_CORE = {"ET": ("NCR",)}

RULES = {
    rule.name: rule
    for rule in (
        GLIOMA_2023,
        ScoringRule(name="2023-MEN", dilations=1),
        ScoringRule(name="2023-MET", dilations=1, ignored_up_to=2),
        replace(
            _2024,
            name="2024-GLI",
            ignored_up_to=20,
            penalty=337,
            scores_tissues=True,
            joined_by={"ET": ("NCR", "RC"), "NCR": ("ET", "RC"), "RC": ("ET", "NCR"), "ED": ("ET", "RC", "NCR")},
            exceptions={"ET": {"ignored_up_to": 10}, "NCR": {"dilations": 5}, "RC": {"dilations": 5}},
        ),
        replace(_2024, name="2024-SSA", joined_by=_CORE),
        replace(_2024, name="2024-PED", dilations=5, ignored_up_to=10, scores_tissues=True),
        replace(_2024, name="2024-MET", dilations=1, ignored_up_to=2, penalty=None, joined_by=_CORE),
        replace(_2024, name="2024-MEN", dilations=1, prediction_filter=None),
        replace(
            _2024, name="2024-MEN-RT", dilations=1, penalty=None, prediction_filter="mm3", counts_false_lesions=False
        ),
        replace(_2026, scores_tissues=True),
        replace(_2026, name="2026-MET", large_from=20),
    )
}
