"""Making, reading and checking folds and test sets that keep each patient on one side."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.utils.files import read_json

FOLDS = 5
SEED = 12345  # nnU-Net's seed for its folds.
PAPER_SHARES = {"val": 0.2, "test": 0.1}

Split = dict[str, list[str]]  # Cases under "train" and "val".
Patients = list[list[str]]


def connected_groups(traits: Mapping[str, Iterable[Hashable]]) -> list[list[str]]:
    """Return the groups of cases that are linked by shared traits, sorted."""
    groups = DisjointSet(traits)
    first_with: dict[Hashable, str] = {}
    for case, case_traits in traits.items():
        for trait in case_traits:
            groups.merge(case, first_with.setdefault(trait, case))
    return sorted(sorted(group) for group in groups.subsets())


def make_splits(patients: Patients) -> list[Split]:
    """Return nnU-Net's default folds, split by patient. With one case per patient, they equal nnU-Net's own."""
    from nnunetv2.utilities.crossval_split import generate_crossval_split  # scikit-learn is slow to import.

    cases_of = {cases[0]: cases for cases in patients}
    return [
        {side: sorted(case for first in firsts for case in cases_of[first]) for side, firsts in split.items()}
        for split in generate_crossval_split(sorted(cases_of), seed=SEED, n_splits=min(FOLDS, len(patients)))
    ]


def split_by_share(patients: Patients, shares: Mapping[str, float]) -> dict[str, Patients]:
    """Give each side its share of the patients (at least one), and return the rest under "train"."""
    rest = [patients[index] for index in np.random.RandomState(SEED).permutation(len(patients))]
    sides = {}
    for side, share in shares.items():
        count = max(1, round(share * len(patients))) if share else 0
        sides[side], rest = sorted(rest[:count]), rest[count:]
    if not rest:
        raise MMSCAError(f"Holding out that many of the {len(patients)} patients would leave none to train on.")
    return sides | {"train": sorted(rest)}


def read_splits(file: Path) -> list[Split]:
    content = read_json(file)
    try:
        splits = [{side: split[side] for side in ("train", "val")} for split in content]
    except (TypeError, KeyError):
        splits = []
    lists = [cases for split in splits for cases in split.values()]
    if not lists or not all(isinstance(cases, list) and {*map(type, cases)} == {str} for cases in lists):
        raise MMSCAError(
            f'{file} is not like nnU-Net\'s splits_final.json: [{{"train": [CASE...], "val": [CASE...]}}].'
        )
    for fold, split in enumerate(splits):
        if repeated := [case for case, count in Counter(split["train"] + split["val"]).items() if count > 1]:
            raise MMSCAError(f"Fold {fold} of {file} names {repeated[0]} twice.")
    return splits


def describe_leaks(splits: list[Split], patient_of: Callable[[str], str]) -> list[str]:
    """Return one sentence for each validation case whose patient is also in that fold's training set."""
    leaks = []
    for fold, split in enumerate(splits):
        trained = defaultdict(list)
        for case in split["train"]:
            trained[patient_of(case)].append(case)
        leaks += [
            f"Fold {fold} validates on {case} and trains on {', '.join(others)} of the same patient."
            for case in split["val"]
            if (others := trained.get(patient_of(case)))
        ]
    return leaks
