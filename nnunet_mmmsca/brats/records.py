"""What a converted dataset records of its origin."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nnunet_mmmsca.brats.cases import Case, find_labelled
from nnunet_mmmsca.brats.checks import require_prepared
from nnunet_mmmsca.brats.editions import official_name
from nnunet_mmmsca.brats.options import ConversionOptions
from nnunet_mmmsca.brats.patients import PatientIndex, find_aliases
from nnunet_mmmsca.brats.scans import read_labelled
from nnunet_mmmsca.brats.sources import Source
from nnunet_mmmsca.brats.splits import read_splits
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import read_json
from nnunet_mmmsca.parallel import map_cases, try_cases

SOURCES_FILE = "sources.json"  # The edition, grade, patient and digest of each case.
CONVERSION_FILE = "conversion.json"  # The settings, and the cases that were left out.


def grade_of(mask: Path) -> str | None:
    """Up to 2019 the cases lie in a folder for each grade."""
    return next((f.name.upper() for f in mask.absolute().parents[:4] if f.name.upper() in ("HGG", "LGG")), None)


def files_digest(case: Case) -> str:
    digest = hashlib.sha256()
    for path in case.files:
        try:
            with path.open("rb") as file:
                while block := file.read(2**20):
                    digest.update(block)
        except OSError as error:
            raise MMSCAError(f"{path} cannot be read: {error.strerror}.") from error
    return digest.hexdigest()


def settings_of(options: ConversionOptions) -> dict[str, Any]:
    """Those that shape the dataset and are not at their defaults. A file of splits counts by its content."""
    settings = asdict(options) | dict.fromkeys(("skip_bad", "allow_unprepared", "allow_leaks", "similar_names"))
    if isinstance(options.splits, Path):
        settings["splits"] = hashlib.sha256(repr(read_splits(options.splits)).encode()).hexdigest()
    return {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items() if value}


def read_conversion(dataset: Path) -> dict[str, Any]:
    file = dataset / CONVERSION_FILE
    return read_json(file) if file.exists() else {"settings": {}, "skipped": {}, "copies": {}}


def was_made_from(dataset: Path, sources: Sequence[Source], options: ConversionOptions) -> bool:
    """Whether the dataset came from exactly these files, patients and settings, wherever the files lie now."""
    recorded = {official_name(name): entry for name, entry in read_json(dataset / SOURCES_FILE).items()}
    conversion, found = read_conversion(dataset), find_labelled(sources, options, converted=True).for_training().cases
    left_out = conversion["skipped"].keys() | conversion["copies"].keys()
    cases = {case.name: case for case in found if case.name not in left_out}
    if conversion["settings"] != settings_of(options) or recorded.keys() != cases.keys():
        return False
    index = PatientIndex.of_cases(cases, {}, find_aliases(sources), similar_names=options.similar_names, settled=cases)
    joined = any(len({recorded[name].get("patient") for name in names}) > 1 for names in index.patients)
    if joined and not options.allow_leaks:  # Older datasets record no patients, and pass.
        return False

    def is_usable(case: Case) -> bool:
        require_prepared(read_labelled(case)[0], allow=options.allow_unprepared)
        return True

    if True in try_cases(is_usable, [case for case in found if case.name in conversion["skipped"]], title="Checking"):
        return False
    digests = map_cases(files_digest, list(cases.values()), title="Checking")
    return digests == [recorded[name]["sha256"] for name in cases]
