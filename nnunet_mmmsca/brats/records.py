"""What a converted dataset records of its origin."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nnunet_mmmsca.brats.cases import Case, Found
from nnunet_mmmsca.brats.editions import official_name
from nnunet_mmmsca.brats.options import ConversionOptions
from nnunet_mmmsca.brats.splits import read_splits
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import read_json
from nnunet_mmmsca.parallel import map_cases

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
    settings = asdict(options) | {"skip_bad": False}
    if isinstance(options.splits, Path):
        settings["splits"] = hashlib.sha256(repr(read_splits(options.splits)).encode()).hexdigest()
    return {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items() if value}


def read_conversion(dataset: Path) -> dict[str, Any]:
    file = dataset / CONVERSION_FILE
    return read_json(file) if file.exists() else {"settings": {}, "skipped": {}, "copies": {}}


def was_made_from(dataset: Path, found: Found, options: ConversionOptions) -> bool:
    """Whether the dataset came from exactly these files and settings, wherever the files lie now."""
    recorded = {official_name(name): entry["sha256"] for name, entry in read_json(dataset / SOURCES_FILE).items()}
    conversion = read_conversion(dataset)
    left_out = conversion["skipped"].keys() | conversion["copies"].keys()
    cases = [case for case in found.for_training().cases if case.name not in left_out]
    if conversion["settings"] != settings_of(options) or recorded.keys() != {case.name for case in cases}:
        return False
    return map_cases(files_digest, cases, title="Checking") == [recorded[case.name] for case in cases]
