"""Finding duplicate scans and the cases of one patient, so that no patient is both trained on and scored."""

from __future__ import annotations

import itertools
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnunet_mmmsca.brats.cases import Case, find_scans
from nnunet_mmmsca.brats.dataset_json import PATIENTS_KEY, SOURCES_FILE
from nnunet_mmmsca.brats.editions import CHANNELS, EDITIONS, GLIOMA, edition_of, editions_named
from nnunet_mmmsca.brats.names import patient_named, patient_of, role_named, without_date, without_wrappers
from nnunet_mmmsca.brats.options import SimilarNames
from nnunet_mmmsca.brats.scans import read_scan, volume_digest
from nnunet_mmmsca.brats.sources import Source, read_source
from nnunet_mmmsca.brats.splits import Patients, Split, connected_groups, describe_leaks, split_by_share
from nnunet_mmmsca.brats.tables import MAX_VISITS, Aliases, patient_key, read_mapping_workbook, read_name_mapping
from nnunet_mmmsca.brats.volumes import RAS, Scan
from nnunet_mmmsca.errors import MMSCAError, format_names, raise_if_any
from nnunet_mmmsca.utils.files import JsonObject, read_json_if_complete
from nnunet_mmmsca.utils.parallel import map_cases

log = logging.getLogger(__name__)

HIDDEN_VISITS = (*editions_named("2021"), *editions_named("FeTS2022"))
MAPPING_ADVICE = (
    "BraTS 2021 names a patient's repeat visits like different patients, so these folds are not by patient. Put the "
    "organisers' BraTS2023_2017_GLI_Mapping.xlsx beside the download, and convert it again."
)
MAX_SIMILAR_NAMES = 4  # More cases with one prefix, such as HGG_001 to HGG_210, are a cohort.


BLOCKS = 16  # Along each axis of the brain's bounding box.
SAME_SCAN_CORRELATION = 0.9  # Between two asymmetry maps.


@dataclass(frozen=True)
class ScanFingerprint:
    digests: tuple[str, ...]
    asymmetry: np.ndarray | None


class PatientIndex:
    """The patient of each case, named after its first case. Used for conversion, test sets, training and reports."""

    def __init__(self, traits: Mapping[str, Iterable[Hashable]]) -> None:
        """Group the cases that share any trait into one patient."""
        self.patients: Patients = connected_groups(traits)
        self._patient_of = {case: cases[0] for cases in self.patients for case in cases}

    def __getitem__(self, case: str) -> str:
        return self._patient_of[case]

    @classmethod
    def of_names(cls, cases: Iterable[str], recorded: Mapping[str, str | None]) -> PatientIndex:
        """Index cases by the patients that a dataset has `recorded`, and by their names, which any dataset has."""
        return cls({case: [_by_name(case), ("recorded", recorded.get(case) or case)] for case in cases})

    @classmethod
    def of_cases(
        cls,
        cases: Mapping[str, Case],
        fingerprints: Mapping[str, ScanFingerprint],
        aliases: Mapping[str, Aliases],
        *,
        similar_names: SimilarNames | None,
        settled: Collection[str] = (),
    ) -> PatientIndex:
        """Index the keys of `cases`. A case without a fingerprint is matched by its names alone.

        Where names only suggest one patient, `similar_names` must say, unless all those cases are `settled`.
        """
        traits: dict[str, list[Hashable]] = {}
        for key, case in cases.items():
            traits[key] = [_by_name(name) for name in _names(case, aliases)]
            traits[key] += [_by_name(row.patient)] if (row := aliases.get(case.name)) and row.patient else []
            traits[key] += [("given", patient_key(case.patient))] if case.patient else []
            traits[key] += fingerprints[key].digests if key in fingerprints else ()
        links: list[Sequence[str]] = [
            *match_by_asymmetry(cases, {key: each.asymmetry for key, each in fingerprints.items()})
        ]
        index = cls(_linked(traits, links))
        similar = [keys for keys in _similar(cases) if len({index[key] for key in keys}) > 1]
        if similar_names is None and (unsettled := [keys for keys in similar if not all(k in settled for k in keys)]):
            examples = "; ".join(format_names({cases[key].name for key in keys}, limit=3) for keys in unsettled[:3])
            raise MMSCAError(
                f"By their names, folders or rows, some cases may be visits of one patient ({len(unsettled)} such "
                f"groups): {examples}. A patient must not be both trained on and scored, so give "
                "--similar-names same-patient or --similar-names different-patients."
            )
        return cls(_linked(traits, links + similar)) if similar_names == "same-patient" else index


def find_leaks(splits: list[Split], recorded: Mapping[str, str | None]) -> list[str]:
    """Return one sentence for each case that a fold validates on while it trains on that patient."""
    index = PatientIndex.of_names({case for split in splits for side in split.values() for case in side}, recorded)
    return describe_leaks(splits, index.__getitem__)


def _by_name(case: str) -> Hashable:
    patient = patient_of(case).casefold()
    return "name", patient_key(patient) if edition_of(case) else patient  # UCSF-PDGM-57 is UCSF-PDGM-0057.


def _linked(traits: Mapping[str, list[Hashable]], links: Sequence[Sequence[str]]) -> dict[str, list[Hashable]]:
    linked = {key: list(case_traits) for key, case_traits in traits.items()}
    for number, keys in enumerate(links):
        for key in keys:
            linked[key].append(("link", number))
    return linked


def _similar(cases: Mapping[str, Case]) -> list[Sequence[str]]:
    """Group possible visits: `P1_a` and `P1_b` beside `P2_a`, two cases in a folder `P1`, or a row and blanks below."""
    groups = [*_grouped({key: case.patient_above for key, case in cases.items() if case.patient_above}).values()]
    names = {key: case.name.casefold() for key, case in cases.items() if not case.patient and not edition_of(case.name)}
    for shorten in (_without_last_word, _up_to_first_number):
        prefixes = {key: patient_named(name) or shorten(name) for key, name in names.items()}
        full_names = set(prefixes.values()) & set(names.values())  # As P1 is beside P1_2.
        candidates = _grouped(
            {key: names[key] if names[key] in full_names else prefix for key, prefix in prefixes.items()}
        )
        most = {prefix: MAX_VISITS if _is_id(prefix) else MAX_SIMILAR_NAMES for prefix in candidates}
        groups += [
            keys
            for prefix, keys in candidates.items()
            if len(keys) <= most[prefix] and (len(candidates) > 1 or full_names)
        ]
    parents = {key: _parent_folder(cases[key]) for key, name in names.items() if not patient_named(name)}
    candidates = _grouped(
        {key: str(folder) for key, folder in parents.items() if _is_id(folder.name) and not role_named(folder.name)}
    )
    groups += [keys for keys in candidates.values() if len(candidates) > 1 and len(keys) <= MAX_VISITS]
    return list(dict.fromkeys(map(tuple, groups)))


def _grouped(values: Mapping[str, str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for key, value in values.items():
        groups[value].append(key)
    return groups


def _without_last_word(name: str) -> str:
    return undated if (undated := without_date(name)) != name else re.sub(r"(?<=.)[-_. ][^-_. ]+$", "", name)


def _up_to_first_number(name: str) -> str:
    """Return the name up to the end of its first number. A date at the end does not count."""
    return re.sub(r"^(\D*\d+)\D.*", r"\1", without_date(name))


def _parent_folder(case: Case) -> Path:
    """Return the folder that holds the case's files, or its parent if the case is named after it."""
    folder = without_wrappers(case.files[0].parent)
    return folder.parent if case.name.casefold().endswith(folder.name.casefold()) else folder


def _is_id(word: str) -> bool:
    return any(map(str.isdigit, word))


def find_aliases(sources: Sequence[Source]) -> dict[str, Aliases]:
    """Return the aliases of each case, from any `name_mapping.csv` in the sources and the organisers' workbook."""
    tables = [file for source in sources for file in source.files if file.name.lower() == "name_mapping.csv"]
    rows = [row for file in tables for row in read_name_mapping(file)]
    for file in dict.fromkeys(file for source in sources for file in source.mappings):
        log.info("Taking the patients of BraTS's gliomas from %s.", file.name)
        rows += read_mapping_workbook(file)
    aliases: dict[str, Aliases] = {}
    for group in connected_groups({str(number): row.names for number, row in enumerate(rows)}):
        same = [rows[int(number)] for number in group]
        names = tuple(dict.fromkeys(name for row in same for name in row.names))
        grade, patient = (next(filter(None, (getattr(row, key) for row in same)), None) for key in ("grade", "patient"))
        aliases |= dict.fromkeys(names, Aliases(names, grade, patient))
    return aliases


def lacks_patient(case: str, aliases: Mapping[str, Aliases]) -> bool:
    """Return whether a case is of BraTS 2021, whose names hide repeat visits, and the workbook has not mapped it."""
    names = aliases[case].names if case in aliases else ()
    return edition_of(case) in HIDDEN_VISITS and not any(edition_of(name) is GLIOMA for name in names)


def fingerprint_scan(scan: Scan, *, with_asymmetry: bool) -> ScanFingerprint:
    return ScanFingerprint(tuple(map(volume_digest, scan.values())), asymmetry_map(scan) if with_asymmetry else None)


def find_copies(
    cases: Mapping[str, Case],
    fingerprints: Mapping[str, ScanFingerprint],
    aliases: Mapping[str, Aliases],
    *,
    needed: Collection[str] = (),
) -> dict[str, str]:
    """Map each duplicate to the case kept: any `needed`, or else the latest edition's, whose labels may be revised."""
    of_scan = {name: [fingerprints[name].digests, *_names(case, aliases)] for name, case in cases.items()}
    years = {name: EDITIONS.index(case.edition) if case.edition else -1 for name, case in cases.items()}
    copies: dict[str, str] = {}
    for names in connected_groups(of_scan):
        used = max(names, key=lambda name: (name in needed, years[name]))
        copies |= {name: used for name in names if name != used and name not in needed}
    return copies


def _names(case: Case, aliases: Mapping[str, Aliases]) -> tuple[str, ...]:
    return aliases[case.name].names if case.name in aliases else (case.name,)


def _origin(key: str, case: Case) -> Hashable:
    """Return what cases share if they were preprocessed alike: their side, as in `test/CASE`, source and edition."""
    return key.rpartition("/")[0], case.source, case.edition and case.edition.name


def has_several_origins(cases: Mapping[str, Case]) -> bool:
    return len({_origin(key, case) for key, case in cases.items()}) > 1


def asymmetry_map(scan: Scan) -> np.ndarray:
    """Return a coarse map of the differences between left and right, which tell otherwise similar brains apart.

    It has a row of length 1 for each sequence, and zeros for an absent one.
    """
    volumes = {channel: volume.oriented_like(RAS).voxels for channel, volume in scan.items()}
    brain = next(iter(volumes.values())) != 0
    inside = [np.flatnonzero(brain.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
    edges = [np.linspace(where[0], where[-1] + 1, BLOCKS + 1) for where in inside]
    # Each block's share of each slice.
    x, y, z = (
        np.diff(np.clip(edge[:, None] - np.arange(size), 0, 1), axis=0).astype(np.float32)
        for edge, size in zip(edges, brain.shape, strict=True)
    )
    rows = np.zeros((len(CHANNELS), BLOCKS**3 // 2), np.float16)
    for channel, voxels in volumes.items():
        centred = (voxels - voxels[::2, ::2, ::2][brain[::2, ::2, ::2]].mean(dtype=np.float32)) * brain
        blocks = np.einsum("ax,by,cz,xyz->abc", x, y, z, centred, optimize=True)
        half = (blocks - blocks[::-1])[: BLOCKS // 2].ravel()
        rows[CHANNELS.index(channel)] = half / (np.linalg.norm(half) or 1)
    return rows


def match_by_asymmetry(cases: Mapping[str, Case], maps: Mapping[str, np.ndarray | None]) -> list[tuple[str, str]]:
    """Pair each case with the most similar one of each other origin, if similar enough. A mirror image also matches."""
    by_origin = defaultdict(list)
    for key in (key for key, each in maps.items() if each is not None):
        by_origin[_origin(key, cases[key])].append(key)
    stacks = [(keys, np.array([maps[key] for key in keys], np.float32)) for keys in by_origin.values()]
    pairs = []
    for (keys, first), (other_keys, second) in itertools.combinations(stacks, 2):
        shared = np.inner(*(each.any(axis=2).astype(np.float32) for each in (first, second)))
        correlation = np.abs(np.tensordot(first, second, ([1, 2], [1, 2]))) / shared.clip(min=1)
        pairs += [
            (key, other_keys[row.argmax()])
            for key, row in zip(keys, correlation, strict=True)
            if row.max() >= SAME_SCAN_CORRELATION
        ]
    return pairs


@dataclass(frozen=True)
class PatientMatch:
    patient: str  # The same for every case of one patient.
    in_dataset: set[str]  # That patient's cases there, whether for training or for testing.


def match_patients(
    cases: Sequence[Case], sources: Sequence[Source], *, dataset: Path, channels: Sequence[str]
) -> dict[str, PatientMatch]:
    """Match each case to the raw `dataset`'s patients. Similar names are one patient: at worst a scan is left out."""
    folders = [read_source(folder) for folder in dataset.glob("imagesT[rs]") if any(folder.iterdir())]
    in_raw = find_scans(folders, channels=channels, numbering=channels, allow_missing=True)
    raise_if_any(list(in_raw.problems.values()))
    recorded = read_json_if_complete(dataset / SOURCES_FILE) or {}
    aliases = {
        name: Aliases(tuple(entry["aliases"]), None, entry.get("mapped_patient"))
        for name, entry in recorded.items()
        if entry.get("aliases")
    }
    pooled = {f"own/{c.name}": replace(c, patient=recorded.get(c.name, {}).get("given_patient")) for c in in_raw.cases}
    pooled |= {case.name: case for case in cases}
    with_asymmetry = has_several_origins(pooled)
    fingerprints = map_cases(
        lambda case: fingerprint_scan(read_scan(case), with_asymmetry=with_asymmetry),
        list(pooled.values()),
        title="Matching patients",
    )
    by_key = dict(zip(pooled, fingerprints, strict=True))
    index = PatientIndex.of_cases(pooled, by_key, aliases | find_aliases(sources), similar_names="same-patient")
    return {
        key: PatientMatch(keys[0], {pooled[other].name for other in keys if "/" in other})
        for keys in index.patients
        for key in keys
        if "/" not in key
    }


def take_share(cases: Sequence[str], dataset: JsonObject, share: float) -> tuple[list[str], list[str]]:
    """Return the cases of that share of the patients, and the rest. A smaller share is a subset of a larger one."""
    sides = split_by_share(PatientIndex.of_names(cases, dataset.get(PATIENTS_KEY, {})).patients, {"taken": share})
    taken, rest = (sorted(itertools.chain(*sides[side])) for side in ("taken", "train"))
    return taken, rest
