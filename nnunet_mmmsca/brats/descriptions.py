"""Finding a `dataset.json`, and what it says of channels and patients. `schemes` reads its labels."""

import functools
import re
from collections.abc import Mapping
from contextlib import suppress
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
    return nearest_dataset(folder, levels=2 if folder.name == "validation" else int(bool(within)))


def nearest_dataset(folder: Path, *, levels: int = 2) -> Path | None:
    """This folder or one above it, if it has a `dataset.json`."""
    folders = [folder := folder.resolve(), *folder.parents][: 1 + levels]
    return next((each for each in folders if (each / "dataset.json").is_file()), None)


def declared_channels(dataset: Mapping[str, Any]) -> tuple[str, ...]:
    """In order, and spelt as in CHANNELS where they are recognised."""
    names = dataset.get("channel_names") or dataset.get("modality") or {}
    return tuple(role_named(names[key].strip()) or names[key] for key in sorted(names, key=int))


def described_patient(folder: Path, case: str) -> str | None:
    """In a dataset that we converted."""
    with suppress(MMSCAError):  # Other tools write a dataset.json too.
        return _description(folder, levels=1)[1].get(case)
    return None


def described_channels(folder: Path, case: str) -> tuple[str, ...] | None:
    """From a `dataset.json` in the folder or beside it, or beside that of the cases. None unless their names differ."""
    channels = _description(folder, levels=1 + (folder.name.casefold() == case.casefold()))[0]
    return channels if set(channels) & set(CHANNELS) or len(set(channels)) == len(channels) > 0 else None


def _description(folder: Path, *, levels: int) -> tuple[tuple[str, ...], dict[str, str]]:
    described = nearest_dataset(folder, levels=levels)
    return _read_description(file := described / "dataset.json", file.stat().st_mtime_ns) if described else ((), {})


@functools.lru_cache(maxsize=4)
def _read_description(file: Path, modified: int) -> tuple[tuple[str, ...], dict[str, str]]:
    dataset = read_json(file)
    try:
        return declared_channels(dataset), dataset.get(PATIENTS_KEY, {})
    except (AttributeError, TypeError, ValueError) as error:
        raise MMSCAError(f"{file} does not list its channels as nnU-Net does, by number.") from error
