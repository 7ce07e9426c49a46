"""Which cases are of patients that an nnU-Net dataset holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nnunet_mmmsca.brats.cases import Case, find_scans
from nnunet_mmmsca.brats.likeness import spans_eras
from nnunet_mmmsca.brats.patients import PatientIndex, find_aliases, likeness_of
from nnunet_mmmsca.brats.records import SOURCES_FILE
from nnunet_mmmsca.brats.scans import read_scan
from nnunet_mmmsca.brats.sources import Source, read_source
from nnunet_mmmsca.brats.tables import Aliases
from nnunet_mmmsca.errors import raise_if_any
from nnunet_mmmsca.files import read_whole_json
from nnunet_mmmsca.parallel import map_cases


@dataclass(frozen=True)
class Match:
    patient: str  # The same for every case of one patient.
    in_dataset: set[str]  # That patient's cases there, whether for training or for testing.


def match_patients(
    cases: Sequence[Case], sources: Sequence[Source], *, dataset: Path, channels: Sequence[str]
) -> dict[str, Match]:
    """By case. `dataset` is a raw one. Similar names count as one patient, which at worst leaves a scan out."""
    folders = [read_source(folder) for folder in dataset.glob("imagesT[rs]") if any(folder.iterdir())]
    own = find_scans(folders, channels=channels, numbering=channels, may_lack=True)
    raise_if_any(list(own.problems.values()))
    recorded = read_whole_json(dataset / SOURCES_FILE) or {}
    aliases = {name: Aliases(tuple(e["aliases"]), None) for name, e in recorded.items() if e.get("aliases")}
    pooled = {f"own/{c.name}": replace(c, patient=recorded.get(c.name, {}).get("given_patient")) for c in own.cases}
    pooled |= {case.name: case for case in cases}
    coarse_too = spans_eras(pooled.values())
    likenesses = map_cases(
        lambda case: likeness_of(read_scan(case), coarse_too=coarse_too),
        list(pooled.values()),
        title="Matching patients",
    )
    by_key = dict(zip(pooled, likenesses, strict=True))
    index = PatientIndex.of_cases(pooled, by_key, aliases | find_aliases(sources), similar_names="same-patient")
    return {
        key: Match(keys[0], {pooled[other].name for other in keys if "/" in other})
        for keys in index.patients
        for key in keys
        if "/" not in key
    }
