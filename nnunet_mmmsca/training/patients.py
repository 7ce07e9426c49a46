"""Choosing among a fold's training cases by patient."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from nnunet_mmmsca.brats.editions import PATIENTS_KEY, patient_of
from nnunet_mmmsca.brats.splits import draw, join


def recorded_patient(dataset: Mapping[str, Any], case: str) -> str:
    return dataset.get(PATIENTS_KEY, {}).get(case) or patient_of(case)


def take_share(cases: Sequence[str], dataset: Mapping[str, Any], share: float) -> tuple[list[str], list[str]]:
    """The cases of that share of the patients, and the rest. A smaller share lies within a larger one."""
    sides = draw(join({case: [recorded_patient(dataset, case)] for case in cases}), {"taken": share})
    taken, rest = (sorted(itertools.chain(*sides[side])) for side in ("taken", "train"))
    return taken, rest
