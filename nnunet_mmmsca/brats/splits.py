"""Cross-validation folds that keep each patient on one side."""

from collections.abc import Mapping

from nnunetv2.utilities.crossval_split import generate_crossval_split
from scipy.cluster.hierarchy import DisjointSet

from nnunet_mmmsca.brats.editions import patient_of

FOLDS = 5


def group_by_patient(scans: Mapping[str, str]) -> list[list[str]]:
    """Join cases that share a patient number or a scan. `scans` maps each case to a digest of its voxels."""
    groups = DisjointSet(scans)
    first_with: dict[tuple[str, str], str] = {}
    for case, digest in scans.items():
        for key in (("patient", patient_of(case)), ("scan", digest)):
            groups.merge(case, first_with.setdefault(key, case))
    return sorted(sorted(group) for group in groups.subsets())


def make_splits(patients: list[list[str]]) -> list[dict[str, list[str]]]:
    """nnU-Net's default split, of patients. With one scan each, these are the folds that it would make itself."""
    cases_of = {cases[0]: cases for cases in patients}
    return [
        {side: sorted(case for first in firsts for case in cases_of[first]) for side, firsts in split.items()}
        for split in generate_crossval_split(sorted(cases_of), seed=12345, n_splits=FOLDS)
    ]
