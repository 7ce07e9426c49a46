"""Which cases are one scan, and which are of one patient."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnunet_mmmsca.brats.cases import Case
from nnunet_mmmsca.brats.editions import EDITIONS, patient_of
from nnunet_mmmsca.brats.likeness import asymmetry, lookalikes
from nnunet_mmmsca.brats.scans import Scan, fingerprint
from nnunet_mmmsca.brats.sources import Source
from nnunet_mmmsca.brats.splits import Patients, join
from nnunet_mmmsca.brats.tables import Aliases, read_name_mapping


@dataclass(frozen=True)
class Likeness:
    fingerprints: tuple[str, ...]
    asymmetry: np.ndarray | None


@dataclass(frozen=True)
class Identities:
    patients: Patients  # Without the copies.
    copies: dict[str, str]  # The case that each is a copy of.


def find_aliases(sources: Sequence[Source]) -> dict[str, Aliases]:
    """By case, from each `name_mapping.csv` within the sources."""
    files = [file for source in sources for file in source.files if file.name.lower() == "name_mapping.csv"]
    rows = sorted((row for file in files for row in read_name_mapping(file)), key=lambda row: len(row.names))
    return {name: row for row in rows for name in row.names}  # A later year's row lists the earlier names too.


def likeness_of(scan: Scan, *, coarse_too: bool) -> Likeness:
    return Likeness(tuple(map(fingerprint, scan.values())), asymmetry(scan) if coarse_too else None)


def identify(
    cases: Mapping[str, Case],
    likenesses: Mapping[str, Likeness],
    aliases: Mapping[str, Aliases],
    *,
    needed: Collection[str] = (),
) -> Identities:
    """Of a scan under several names, the latest edition's is used, whose labels may be revised, and any `needed`."""
    of_scan = {name: [likenesses[name].fingerprints, *_names(case, aliases)] for name, case in cases.items()}
    # The Decathlon is last in the table, and older than most.
    years = {name: EDITIONS[:-1].index(c.edition) if c.edition in EDITIONS[:-1] else -1 for name, c in cases.items()}
    copies: dict[str, str] = {}
    for names in join(of_scan):
        used = max(names, key=lambda name: (name in needed, years[name]))
        copies |= {name: used for name in names if name != used and name not in needed}
    patients = group_by_patient(cases, likenesses, aliases)
    return Identities(sorted([name for name in names if name not in copies] for names in patients), copies)


def group_by_patient(
    cases: Mapping[str, Case], likenesses: Mapping[str, Likeness], aliases: Mapping[str, Aliases]
) -> Patients:
    """The keys of `cases`. One without a likeness is known by its names alone."""
    traits: dict[str, list[Hashable]] = {}
    for key, case in cases.items():
        traits[key] = [("numbered", patient_of(name)) for name in _names(case, aliases)]
        traits[key] += [("named", case.patient.casefold())] if case.patient else []
        traits[key] += likenesses[key].fingerprints if key in likenesses else ()
    for pair in lookalikes(cases, {key: each.asymmetry for key, each in likenesses.items()}):
        for key in pair:
            traits[key].append(("alike", pair))
    return join(traits)


def _names(case: Case, aliases: Mapping[str, Aliases]) -> tuple[str, ...]:
    return aliases[case.name].names if case.name in aliases else (case.name,)
