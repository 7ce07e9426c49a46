"""Which cases are one scan, and which are of one patient."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from nnunet_mmmsca.brats.cases import Case
from nnunet_mmmsca.brats.editions import EDITIONS, patient_of
from nnunet_mmmsca.brats.sources import Source
from nnunet_mmmsca.brats.splits import Patients, join
from nnunet_mmmsca.brats.tables import Aliases, read_name_mapping


@dataclass(frozen=True)
class Identities:
    patients: Patients  # Without the copies.
    copies: dict[str, str]  # The case that each is a copy of.


def find_aliases(sources: Sequence[Source]) -> dict[str, Aliases]:
    """By case, from each `name_mapping.csv` within the sources."""
    files = [file for source in sources for file in source.files if file.name.lower() == "name_mapping.csv"]
    rows = sorted((row for file in files for row in read_name_mapping(file)), key=lambda row: len(row.names))
    return {name: row for row in rows for name in row.names}  # A later year's row lists the earlier names too.


def identify(
    cases: Sequence[Case],
    fingerprints: Mapping[str, tuple[str, ...]],
    aliases: Mapping[str, Aliases],
    *,
    needed: Collection[str] = (),
) -> Identities:
    """Of a scan under several names, the latest edition's is used, whose labels may be revised, and any `needed`."""
    of_scan = {case.name: _scan_traits(case, fingerprints[case.name], aliases) for case in cases}
    # The Decathlon is last in the table and made from 2016 and 2017.
    years = {case.name: EDITIONS[:-1].index(case.edition) if case.edition in EDITIONS[:-1] else -1 for case in cases}
    copies: dict[str, str] = {}
    for names in join(of_scan):
        used = max(names, key=lambda name: (name in needed, years[name]))
        copies |= {name: used for name in names if name != used and name not in needed}
    of_patient = {case.name: patient_traits(case, fingerprints[case.name], aliases) for case in cases}
    return Identities(sorted([name for name in names if name not in copies] for names in join(of_patient)), copies)


def patient_traits(case: Case, fingerprints: tuple[str, ...], aliases: Mapping[str, Aliases]) -> list[Hashable]:
    """Two cases that share one are of one patient."""
    names = aliases[case.name].names if case.name in aliases else (case.name,)
    named = [("named", case.patient.casefold())] if case.patient else []
    return [*fingerprints, *(("numbered", patient_of(name)) for name in names), *named]


def _scan_traits(case: Case, fingerprints: tuple[str, ...], aliases: Mapping[str, Aliases]) -> list[Hashable]:
    return [fingerprints, *(aliases[case.name].names if case.name in aliases else ())]
