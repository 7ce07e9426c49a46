"""Which cases are of patients that an nnU-Net dataset holds."""

from collections.abc import Sequence
from pathlib import Path

from nnunet_mmmsca.brats.cases import Case, find_scans
from nnunet_mmmsca.brats.identity import find_aliases, group_by_patient, likeness_of
from nnunet_mmmsca.brats.likeness import spans_eras
from nnunet_mmmsca.brats.scans import read_scan
from nnunet_mmmsca.brats.sources import Source, read_source
from nnunet_mmmsca.errors import raise_if_any
from nnunet_mmmsca.parallel import map_cases


def same_patients(
    cases: Sequence[Case], sources: Sequence[Source], *, dataset: Path, channels: Sequence[str]
) -> dict[str, set[str]]:
    """For each case, those of its patient in the raw `dataset`, whether for training or for testing."""
    folders = [read_source(folder) for folder in dataset.glob("imagesT[rs]") if any(folder.iterdir())]
    own = find_scans(folders, channels=channels, numbering=channels, may_lack=True)
    raise_if_any(list(own.problems.values()))
    pooled = {f"own/{case.name}": case for case in own.cases} | {case.name: case for case in cases}
    coarse_too = spans_eras(pooled.values())
    likenesses = map_cases(
        lambda case: likeness_of(read_scan(case), coarse_too=coarse_too),
        list(pooled.values()),
        title="Matching patients",
    )
    patients = group_by_patient(pooled, dict(zip(pooled, likenesses, strict=True)), find_aliases(sources))
    return {
        key: {pooled[other].name for other in keys if "/" in other}
        for keys in patients
        for key in keys
        if "/" not in key
    }
