"""Choosing among a fold's training cases by patient."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from nnunet_mmmsca.brats.editions import PATIENTS_KEY
from nnunet_mmmsca.brats.patients import PatientIndex
from nnunet_mmmsca.brats.splits import draw


def take_share(cases: Sequence[str], dataset: Mapping[str, Any], share: float) -> tuple[list[str], list[str]]:
    """The cases of that share of the patients, and the rest. A smaller share lies within a larger one."""
    sides = draw(PatientIndex.of_names(cases, dataset.get(PATIENTS_KEY, {})).patients, {"taken": share})
    taken, rest = (sorted(itertools.chain(*sides[side])) for side in ("taken", "train"))
    return taken, rest
