"""The metadata of nnU-Net datasets, ours and other people's: labels, channels, patients and file paths."""

import functools
import re
from contextlib import suppress
from pathlib import Path

from nnunet_mmmsca.brats.editions import BRATS_REGIONS, CHANNELS, REGIONS, Regions, Tissue
from nnunet_mmmsca.brats.names import role_named
from nnunet_mmmsca.brats.options import LabelMode
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.utils.files import JsonObject, read_json

PATIENTS_KEY = "mmsca_patients"  # In a dataset.json: the patient of each case that shares one.
ABSENT_KEY = "mmsca_absent"  # In a dataset.json: the sequences that each incomplete case lacks.
UNPREPARED_KEY = "mmsca_unprepared"  # In a dataset.json: the faults that --allow-unprepared accepted in each case.
MAPPED_KEY = "mmsca_mapped"  # In a dataset.json: true if the organisers' table gave the patients of BraTS 2021.

SOURCES_FILE = "sources.json"  # The edition, grade, patient and digest of each case.
CONVERSION_FILE = "conversion.json"  # The settings, and the cases that were left out.


_REGION_NAMES = {"WT": "whole tumor", "TC": "tumor core", "ET": "enhancing tumor"}
_TISSUE_NAMES = {
    Tissue.OEDEMA: "edema",
    Tissue.NECROSIS: "necrosis",
    Tissue.ENHANCING: "enhancing tumor",
    Tissue.CAVITY: "resection cavity",
    Tissue.CYST: "cyst",
}

_CAVITY_PATTERN, _CYST_PATTERN = r"cavity|^rc$", r"^cyst|^cc$"
_REGION_PATTERNS = {"WT": r"whole|^wt$", "TC": r"^(tumou?r)?core$|^tc$", "ET": r"^(gd)?enhanc|^et$"}
_TISSUE_PATTERNS = {
    Tissue.OEDEMA: r"edema|^ed$|^snfh$|flairhyperint",
    Tissue.NECROSIS: r"necro|^nonenhanc|^(ncr|net|netc|ncrnet)$",
    Tissue.ENHANCING: _REGION_PATTERNS["ET"],
}


_WITHIN_DATASET = re.compile(r"(images|labels|masks?|seg|gt_).*|postprocessed", re.IGNORECASE)


def read_conversion(dataset: Path) -> JsonObject:
    file = dataset / CONVERSION_FILE
    return read_json(file) if file.exists() else {"settings": {}, "skipped": {}, "copies": {}}


def dataset_labels(regions: Regions) -> dict[int, int]:
    """Return what each value stands for in a converted dataset with these regions. nnU-Net allows no gaps."""
    return dict(enumerate(sorted({0}.union(*regions.values()))))


def declare_labels(mode: LabelMode, regions: Regions = BRATS_REGIONS) -> JsonObject:
    """Return the label entries of a `dataset.json`. nnU-Net writes regions in this order, the smallest last."""
    if not regions.keys() >= REGIONS.keys():
        return {"labels": {"background": 0} | {name: value for name, (value,) in regions.items()}}
    value_of = {tissue: value for value, tissue in dataset_labels(regions).items()}
    tissues = {name: value_of[tissue] for tissue, name in _TISSUE_NAMES.items() if tissue in value_of}
    if mode == "classes":
        return {"labels": {"background": 0} | tissues}
    nested = {name: tuple(value_of[tissue] for tissue in regions[region]) for region, name in _REGION_NAMES.items()}
    extra = {name: value for name, value in tissues.items() if value > Tissue.ENHANCING}
    return {"labels": {"background": 0} | nested | extra, "regions_class_order": tuple(tissues.values())}


def declared_values(labels: JsonObject) -> Regions:
    """Return the `labels` of a `dataset.json` as integers, in their order. nnU-Net also accepts them in quotes."""
    if all(key.isdecimal() for key in labels):  # The Decathlon's form: {"1": "edema"}.
        labels = {name: value for value, name in labels.items()}
    return {
        name: tuple(sorted(map(int, values))) if isinstance(values, list | tuple) else (int(values),)
        for name, values in labels.items()
    }


def declared_regions(labels: JsonObject) -> Regions:
    """Return the values of WT, TC, ET and any RC or CC in a `dataset.json`. Other datasets keep their regions."""
    foreground = {
        name: values for name, values in declared_values(labels).items() if name not in ("background", "ignore")
    }
    cavity = {"RC": values} if (values := _values_named(_CAVITY_PATTERN, foreground)) else {}
    regions = {region: _values_named(pattern, foreground) for region, pattern in _REGION_PATTERNS.items()}
    cyst = _values_named(_CYST_PATTERN, foreground)
    if all(regions.values()):
        return regions | cavity | ({"CC": cyst} if cyst and set(cyst) < set(regions["TC"]) else {})
    tissues = {int(tissue): _values_named(pattern, foreground) for tissue, pattern in _TISSUE_PATTERNS.items()}
    if all(tissues.values()):
        tissues[Tissue.CYST] = cyst = tuple(set(cyst).difference(*tissues.values()))
        return (
            {
                region: tuple(sorted({value for part in parts for value in tissues[part]}))
                for region, parts in REGIONS.items()
            }
            | cavity
            | ({"CC": cyst} if cyst else {})
        )
    return foreground


def tissue_named(name: str) -> Tissue | None:
    patterns = {
        Tissue.BACKGROUND: "^background$",
        **_TISSUE_PATTERNS,
        Tissue.CAVITY: _CAVITY_PATTERN,
        Tissue.CYST: _CYST_PATTERN,
    }
    return next((tissue for tissue, pattern in patterns.items() if _is_named(pattern, name)), None)


def _values_named(pattern: str, labels: Regions) -> tuple[int, ...]:
    return tuple(sorted({value for name, values in labels.items() if _is_named(pattern, name) for value in values}))


def _is_named(pattern: str, name: str) -> bool:
    return bool(re.search(pattern, re.sub("[^a-z]", "", name.lower())))


def dataset_folder(folder: Path, *, case: str = "") -> Path | None:
    """Return the folder of the `dataset.json` for a folder of masks, if any. `folder` may be that of one `case`."""
    folder = folder.resolve()
    within = _WITHIN_DATASET.fullmatch(folder.name) or folder.name.casefold() == case.casefold()
    return nearest_dataset(folder, levels=2 if folder.name == "validation" else int(bool(within)))


def nearest_dataset(folder: Path, *, levels: int = 2) -> Path | None:
    """Return the nearest folder with a `dataset.json`: this one, or one up to `levels` above it."""
    folders = [folder := folder.resolve(), *folder.parents][: 1 + levels]
    return next((each for each in folders if (each / "dataset.json").is_file()), None)


def declared_channels(dataset: JsonObject) -> tuple[str, ...]:
    """Return the channel names in order, spelt as in `CHANNELS` where they are recognised."""
    names = dataset.get("channel_names") or dataset.get("modality") or {}
    return tuple(role_named(names[key].strip()) or names[key] for key in sorted(names, key=int))


def described_patient(folder: Path, case: str) -> str | None:
    """Return the patient that the `dataset.json` records for a case, in a dataset that we converted."""
    with suppress(MMSCAError):  # Other tools write a dataset.json too.
        return _description(folder, levels=1)[1].get(case)
    return None


def described_channels(folder: Path, case: str) -> tuple[str, ...] | None:
    """Return the channels in a `dataset.json` in or beside the cases' folder. None if their names say nothing."""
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


def case_files(dataset: Path, name: str, part: str = "Tr", *, channels: int = len(CHANNELS)) -> list[Path]:
    images = [dataset / f"images{part}" / f"{name}_{channel:04d}.nii.gz" for channel in range(channels)]
    return [*images, dataset / f"labels{part}" / f"{name}.nii.gz"]
