"""What a `dataset.json` says of channels and patients. `schemes` reads its labels."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnunet_mmmsca.brats.editions import CHANNELS, PATIENTS_KEY
from nnunet_mmmsca.brats.names import role_named
from nnunet_mmmsca.brats.schemes import dataset_folder
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import read_json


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
    """The channels and patients. Only of a dataset's own folders: a `dataset.json` in any other is of predictions."""
    described = dataset_folder(folder) if re.fullmatch("(images|labels)T[rs]", folder.name) else None
    return _read_description(file := described / "dataset.json", file.stat().st_mtime_ns) if described else ((), {})


@functools.lru_cache(maxsize=4)
def _read_description(file: Path, modified: int) -> tuple[tuple[str, ...], dict[str, str]]:
    dataset = read_json(file)
    try:
        return declared_channels(dataset), dataset.get(PATIENTS_KEY, {})
    except (AttributeError, TypeError, ValueError) as error:
        raise MMSCAError(f"{file} does not list its channels as nnU-Net does, by number.") from error
