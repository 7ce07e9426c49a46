"""Which cases are one scan, and which are of one patient."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunet_mmmsca.brats.cases import Case
from nnunet_mmmsca.brats.editions import EDITIONS, edition_of
from nnunet_mmmsca.brats.likeness import asymmetry, lookalikes
from nnunet_mmmsca.brats.names import patient_named, patient_of, role_named, without_date, without_wrappers
from nnunet_mmmsca.brats.options import SimilarNames
from nnunet_mmmsca.brats.scans import fingerprint
from nnunet_mmmsca.brats.sources import Source
from nnunet_mmmsca.brats.splits import Patients, Split, join, leaks
from nnunet_mmmsca.brats.tables import MOST_VISITS, Aliases, patient_key, read_name_mapping
from nnunet_mmmsca.brats.volumes import Scan
from nnunet_mmmsca.errors import MMSCAError, listed

MOST_SIMILAR_NAMES = 4  # More cases with one start, such as HGG_001 to HGG_210, are a cohort.


@dataclass(frozen=True)
class Likeness:
    fingerprints: tuple[str, ...]
    asymmetry: np.ndarray | None


class PatientIndex:
    """The patient of each case, for conversion, test sets, training and reports. It is named after its first case."""

    def __init__(self, traits: Mapping[str, Iterable[Hashable]]) -> None:
        """Cases that share a trait are of one patient."""
        self.patients: Patients = join(traits)
        self._patient_of = {case: cases[0] for cases in self.patients for case in cases}

    def __getitem__(self, case: str) -> str:
        return self._patient_of[case]

    @classmethod
    def of_names(cls, cases: Iterable[str], recorded: Mapping[str, str | None]) -> PatientIndex:
        """From what a dataset has `recorded`, and from the names, which also serve for other people's datasets."""
        return cls({case: [_by_name(case), ("recorded", recorded.get(case) or case)] for case in cases})

    @classmethod
    def of_cases(
        cls,
        cases: Mapping[str, Case],
        likenesses: Mapping[str, Likeness],
        aliases: Mapping[str, Aliases],
        *,
        similar_names: SimilarNames | None,
        settled: Collection[str] = (),
    ) -> PatientIndex:
        """Of the keys of `cases`. One without a likeness is known by its names alone.

        Where names only suggest one patient, `similar_names` must say, unless all those cases are `settled`.
        """
        traits: dict[str, list[Hashable]] = {}
        for key, case in cases.items():
            traits[key] = [_by_name(name) for name in _names(case, aliases)]
            traits[key] += [("given", patient_key(case.patient))] if case.patient else []
            traits[key] += likenesses[key].fingerprints if key in likenesses else ()
        links: list[Sequence[str]] = [*lookalikes(cases, {key: each.asymmetry for key, each in likenesses.items()})]
        index = cls(_linked(traits, links))
        similar = [keys for keys in _similar(cases) if len({index[key] for key in keys}) > 1]
        if similar_names is None and (unsettled := [keys for keys in similar if not all(k in settled for k in keys)]):
            examples = "; ".join(listed({cases[key].name for key in keys}, most=3) for keys in unsettled[:3])
            raise MMSCAError(
                f"By their names, folders or rows, some cases may be visits of one patient ({len(unsettled)} such "
                f"groups): {examples}. A patient must not be both trained on and scored, so give "
                "--similar-names same-patient or --similar-names different-patients."
            )
        return cls(_linked(traits, links + similar)) if similar_names == "same-patient" else index


def find_leaks(splits: list[Split], recorded: Mapping[str, str | None]) -> list[str]:
    """One sentence for each case that a fold validates on while it trains on that patient."""
    index = PatientIndex.of_names({case for split in splits for side in split.values() for case in side}, recorded)
    return leaks(splits, index.__getitem__)


def _by_name(case: str) -> Hashable:
    return "name", patient_of(case).casefold()


def _linked(traits: Mapping[str, list[Hashable]], links: Sequence[Sequence[str]]) -> dict[str, list[Hashable]]:
    linked = {key: list(own) for key, own in traits.items()}
    for number, keys in enumerate(links):
        for key in keys:
            linked[key].append(("link", number))
    return linked


def _similar(cases: Mapping[str, Case]) -> list[Sequence[str]]:
    """Groups such as `P1_a` and `P1_b` beside `P2_a`, two cases in a folder `P1`, or a row with blank ones below."""
    groups = [*_grouped({key: case.patient_above for key, case in cases.items() if case.patient_above}).values()]
    names = {key: case.name.casefold() for key, case in cases.items() if not case.patient and not edition_of(case.name)}
    for shorten in (_without_last_word, _up_to_first_number):
        starts = {key: patient_named(name) or shorten(name) for key, name in names.items()}
        whole = set(starts.values()) & set(names.values())  # As P1 is beside P1_2.
        found = _grouped({key: names[key] if names[key] in whole else start for key, start in starts.items()})
        most = {start: MOST_VISITS if _is_id(start) else MOST_SIMILAR_NAMES for start in found}
        groups += [keys for start, keys in found.items() if len(keys) <= most[start] and (len(found) > 1 or whole)]
    owners = {key: _owner(cases[key]) for key, name in names.items() if not patient_named(name)}
    found = _grouped(
        {key: str(folder) for key, folder in owners.items() if _is_id(folder.name) and not role_named(folder.name)}
    )
    groups += [keys for keys in found.values() if len(found) > 1 and len(keys) <= MOST_VISITS]
    return list(dict.fromkeys(map(tuple, groups)))


def _grouped(values: Mapping[str, str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for key, value in values.items():
        groups[value].append(key)
    return groups


def _without_last_word(name: str) -> str:
    return undated if (undated := without_date(name)) != name else re.sub(r"(?<=.)[-_. ][^-_. ]+$", "", name)


def _up_to_first_number(name: str) -> str:
    """Unless a date is the first."""
    return re.sub(r"^(\D*\d+)\D.*", r"\1", without_date(name))


def _owner(case: Case) -> Path:
    """The folder that holds the case, or its own folder."""
    folder = without_wrappers(case.files[0].parent)
    return folder.parent if case.name.casefold().endswith(folder.name.casefold()) else folder


def _is_id(word: str) -> bool:
    return any(map(str.isdigit, word))


def find_aliases(sources: Sequence[Source]) -> dict[str, Aliases]:
    """By case, from each `name_mapping.csv` within the sources."""
    files = [file for source in sources for file in source.files if file.name.lower() == "name_mapping.csv"]
    rows = sorted((row for file in files for row in read_name_mapping(file)), key=lambda row: len(row.names))
    return {name: row for row in rows for name in row.names}  # A later year's row lists the earlier names too.


def likeness_of(scan: Scan, *, coarse_too: bool) -> Likeness:
    return Likeness(tuple(map(fingerprint, scan.values())), asymmetry(scan) if coarse_too else None)


def find_copies(
    cases: Mapping[str, Case],
    likenesses: Mapping[str, Likeness],
    aliases: Mapping[str, Aliases],
    *,
    needed: Collection[str] = (),
) -> dict[str, str]:
    """The case that each is a copy of. The latest edition's is used, whose labels may be revised, and any `needed`."""
    of_scan = {name: [likenesses[name].fingerprints, *_names(case, aliases)] for name, case in cases.items()}
    # The Decathlon is last in the table, and older than most.
    years = {name: EDITIONS[:-1].index(c.edition) if c.edition in EDITIONS[:-1] else -1 for name, c in cases.items()}
    copies: dict[str, str] = {}
    for names in join(of_scan):
        used = max(names, key=lambda name: (name in needed, years[name]))
        copies |= {name: used for name in names if name != used and name not in needed}
    return copies


def _names(case: Case, aliases: Mapping[str, Aliases]) -> tuple[str, ...]:
    return aliases[case.name].names if case.name in aliases else (case.name,)
