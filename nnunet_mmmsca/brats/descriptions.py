"""Finding a `dataset.json`, and what it says of channels and patients. `schemes` reads its labels."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnunet_mmmsca.brats.editions import CHANNELS, PATIENTS_KEY
from nnunet_mmmsca.brats.names import role_named
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import read_json

_WITHIN_DATASET = re.compile(r"(images|labels|masks?|seg|gt_).*|postprocessed", re.IGNORECASE)


def dataset_folder(folder: Path, *, case: str = "") -> Path | None:
    """Where the `dataset.json` of a folder of masks lies, if there is one. It may be the folder of one `case`."""
    folder = folder.resolve()
    within = _WITHIN_DATASET.fullmatch(folder.name) or folder.name.casefold() == case.casefold()
    return _nearest_dataset(folder, levels=2 if folder.name == "validation" else int(bool(within)))


def _nearest_dataset(folder: Path, *, levels: int) -> Path | None:
    return next((each for each in [folder, *folder.parents][: 1 + levels] if (each / "dataset.json").is_file()), None)


def declared_channels(dataset: Mapping[str, Any]) -> tuple[str, ...]:
    """In order, and spelt as in CHANNELS where they are recognised."""
    names = dataset.get("channel_names") or dataset.get("modality") or {}
    return tuple(role_named(names[key].strip()) or names[key] for key in sorted(names, key=int))


def described_patient(folder: Path, case: str) -> str | None:
    """In a dataset that we converted."""
    return _description(folder)[1].get(case)


def described_channels(folder: Path) -> tuple[str, ...] | None:
    return channels if set(channels := _description(folder)[0]) & set(CHANNELS) else None


def _description(folder: Path) -> tuple[tuple[str, ...], dict[str, str]]:
    """The channels and patients, from a `dataset.json` in the folder or beside it."""
    described = _nearest_dataset(folder.resolve(), levels=1)
    return _read_description(file := described / "dataset.json", file.stat().st_mtime_ns) if described else ((), {})


@functools.lru_cache(maxsize=4)
def _read_description(file: Path, modified: int) -> tuple[tuple[str, ...], dict[str, str]]:
    dataset = read_json(file)
    try:
        return declared_channels(dataset), dataset.get(PATIENTS_KEY, {})
    except (AttributeError, TypeError, ValueError) as error:
        raise MMSCAError(f"{file} does not list its channels as nnU-Net does, by number.") from error
