"""BraTS folders to an nnU-Net dataset."""

import gzip
import hashlib
import logging
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
from nnunetv2.dataset_conversion.generate_dataset_json import generate_dataset_json
from nnunetv2.paths import nnUNet_raw
from nnunetv2.utilities.dataset_name_id_conversion import find_candidate_datasets

from nnunet_mmmsca.brats.cases import SOURCES_FILE, Case, find_cases, grade_of
from nnunet_mmmsca.brats.editions import CHANNELS
from nnunet_mmmsca.brats.labels import LabelMode, declare_labels
from nnunet_mmmsca.brats.phantoms import PHANTOM_MARK
from nnunet_mmmsca.brats.splits import FOLDS, group_by_patient, make_splits
from nnunet_mmmsca.brats.volumes import Volume
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import atomic_folder, read_json, write_json
from nnunet_mmmsca.parallel import map_cases

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Converted:
    scan_digest: str
    files_digest: str
    synthetic: bool


def convert(sources: Sequence[Path], dataset_id: int, *, labels: LabelMode = "regions", name: str = "BraTS") -> Path:
    """Pool the cases below `sources` into a new dataset in `$nnUNet_raw`, and return its folder.

    Example:
        convert([Path("MICCAI_BraTS2020_TrainingData")], 1)  # $nnUNet_raw/Dataset001_BraTS
    """
    if not nnUNet_raw.get():
        raise MMSCAError("nnUNet_raw is not set. Set it to the folder that holds nnU-Net's raw datasets.")
    if not 1 <= dataset_id <= 999:
        raise MMSCAError(f"A dataset ID lies between 1 and 999, not {dataset_id}.")
    if not re.fullmatch(r"[\w-]+", name):
        raise MMSCAError(f"A dataset name has only letters, digits, _ and -, not {name!r}.")
    if taken := list(find_candidate_datasets(dataset_id)):
        raise MMSCAError(f"Dataset ID {dataset_id} is already in use by {taken[0]}. Choose another.")
    folder = Path(nnUNet_raw, f"Dataset{dataset_id:03d}_{name}")
    write_dataset(find_cases(sources), folder, labels=labels)
    return folder


def write_dataset(cases: Sequence[Case], folder: Path, *, labels: LabelMode) -> None:
    """Check and convert every case. `folder` appears only if all of them are sound."""
    with atomic_folder(folder) as staged:
        (staged / "imagesTr").mkdir()
        (staged / "labelsTr").mkdir()
        converted = map_cases(partial(_convert_case, staged), cases, title="Converting")
        pairs = list(zip(cases, converted, strict=True))
        write_json(
            staged / SOURCES_FILE,
            {
                c.name: {"edition": c.edition.name, "grade": grade_of(c.mask), "sha256": done.files_digest}
                for c, done in pairs
            },
        )
        patients = group_by_patient({case.name: done.scan_digest for case, done in pairs})
        if len(patients) >= FOLDS:
            write_json(staged / "splits_final.json", make_splits(patients))
        _describe(staged, cases, labels=labels, synthetic=any(done.synthetic for done in converted))
    log.info("Converted %d cases of %d patients.", len(cases), len(patients))


def was_made_from(folder: Path, cases: Sequence[Case]) -> bool:
    """Whether the dataset in `folder` came from exactly these files, wherever they lie now."""
    recorded = {name: source["sha256"] for name, source in read_json(folder / SOURCES_FILE).items()}
    if recorded.keys() != {case.name for case in cases}:
        return False
    return map_cases(_files_digest, cases, title="Checking") == [recorded[case.name] for case in cases]


def _convert_case(dataset: Path, case: Case) -> _Converted:
    images = [_read_image(path) for path in case.images]
    mask = Volume.read(case.mask)
    for volume in (*images[1:], mask):
        volume.require_grid_of(images[0])
    tissues = mask.relabelled(case.edition.labels, scheme=f"BraTS {case.edition.name}")
    # The image's affine, not the mask's: they may differ by rounding, which nnU-Net's integrity check reports.
    converted = nibabel.Nifti1Image(tissues, images[0].affine, images[0].header, dtype=np.uint8)
    nibabel.save(converted, dataset / "labelsTr" / f"{case.name}.nii.gz")
    for channel, path in enumerate(case.images):
        _copy_compressed(path, dataset / "imagesTr" / f"{case.name}_{channel:04d}.nii.gz")
    return _Converted(
        scan_digest=hashlib.sha256(images[0].voxels.astype(np.float32).ravel(order="F").data).hexdigest(),
        files_digest=_files_digest(case),
        synthetic=images[0].header["descrip"] == PHANTOM_MARK,
    )


def _read_image(path: Path) -> Volume:
    image = Volume.read(path)
    low, high = image.voxels.min(), image.voxels.max()
    if not np.isfinite([low, high]).all():
        raise MMSCAError(f"{path} holds NaN or infinite values.")
    if low == high:
        raise MMSCAError(f"{path} is blank: every voxel is {low}.")
    return image


def _copy_compressed(source: Path, target: Path) -> None:
    if source.suffix.lower() == ".gz":
        shutil.copyfile(source, target)
    else:
        target.write_bytes(gzip.compress(source.read_bytes(), compresslevel=1, mtime=0))


def _files_digest(case: Case) -> str:
    digest = hashlib.sha256()
    for path in (*case.images, case.mask):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _describe(dataset: Path, cases: Sequence[Case], *, labels: LabelMode, synthetic: bool) -> None:
    editions = ", ".join(sorted({case.edition.name for case in cases}))
    generate_dataset_json(
        str(dataset),
        channel_names=dict(enumerate(CHANNELS)),
        num_training_cases=len(cases),
        file_ending=".nii.gz",
        description="Synthetic phantoms" if synthetic else f"BraTS {editions}",
        license="The terms of each source apply.",
        converted_by="nnunet-mmmsca",
        overwrite_image_reader_writer="NibabelIOWithReorient",  # Editions store their voxels in different orientations.
        synthetic=synthetic,
        **declare_labels(labels),
    )
