"""Conversion of BraTS downloads to an nnU-Net dataset, and the check that a dataset still matches its sources."""

import logging
import re
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
from nibabel import Nifti1Image
from nnunetv2.dataset_conversion.generate_dataset_json import generate_dataset_json
from nnunetv2.paths import nnUNet_raw
from nnunetv2.utilities.dataset_name_id_conversion import find_candidate_datasets

from nnunet_mmmsca.brats.cases import Case, FoundCases, find_labelled
from nnunet_mmmsca.brats.datalists import TRAINS_IN_ALL_FOLDS
from nnunet_mmmsca.brats.dataset_json import (
    ABSENT_KEY,
    CONVERSION_FILE,
    MAPPED_KEY,
    PATIENTS_KEY,
    SOURCES_FILE,
    UNPREPARED_KEY,
    case_files,
    dataset_labels,
    declare_labels,
    read_conversion,
)
from nnunet_mmmsca.brats.editions import CHANNELS, Regions, Tissue, official_name, regions_of, values_by_tissue
from nnunet_mmmsca.brats.names import grade_of
from nnunet_mmmsca.brats.options import ConversionOptions, LabelMode
from nnunet_mmmsca.brats.patients import (
    HIDDEN_VISITS,
    MAPPING_ADVICE,
    PatientIndex,
    ScanFingerprint,
    find_aliases,
    find_copies,
    fingerprint_scan,
    has_several_origins,
    lacks_patient,
)
from nnunet_mmmsca.brats.phantoms import PHANTOM_DESCRIPTION
from nnunet_mmmsca.brats.scans import read_labelled, require_prepared_case
from nnunet_mmmsca.brats.sources import Source, open_sources
from nnunet_mmmsca.brats.splits import (
    PAPER_SHARES,
    Patients,
    Split,
    describe_leaks,
    make_splits,
    read_splits,
    split_by_share,
)
from nnunet_mmmsca.brats.volumes import UnknownLabelError, Volume, compress
from nnunet_mmmsca.errors import MMSCAError, UnexpectedError, format_names, raise_if_any
from nnunet_mmmsca.utils.cache import digest, format_1_digest
from nnunet_mmmsca.utils.files import JsonObject, PathLike, as_paths, atomic_folder, read_json, write_json
from nnunet_mmmsca.utils.parallel import map_cases, try_cases

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Converted:
    fingerprint: ScanFingerprint
    files_digest: str
    synthetic: bool
    absent: list[str]
    unprepared: tuple[str, ...]


def convert(
    sources: PathLike | Sequence[PathLike],
    dataset_id: int,
    *,
    labels: LabelMode = "regions",
    name: str = "BraTS",
    options: ConversionOptions = ConversionOptions(),  # noqa: B008 (frozen)
) -> Path:
    """Pool the cases in `sources` into a new dataset in `$nnUNet_raw`, and return its folder.

    Args:
        sources: Folders, archives, CSV files of paths or MONAI datalists.
        dataset_id: An unused ID.
        labels: Overlapping "regions" as in nnU-Net, or the paper's "classes".
        name: The dataset is called `DatasetID_NAME`.
        options: The editions, the splits, and what to do with bad cases.

    Example:
        convert("MICCAI_BraTS2020_TrainingData.zip", 1)  # $nnUNet_raw/Dataset001_BraTS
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
    with open_sources(as_paths(sources), output=folder.parent, ignore=[folder.parent]) as opened:
        write_dataset(opened, folder, labels=labels, options=options)
    return folder


def write_dataset(sources: Sequence[Source], folder: Path, *, labels: LabelMode, options: ConversionOptions) -> None:
    """Check and convert every case. `folder` appears only if all of them are valid, or the bad ones may be skipped."""
    found = find_labelled(sources, options).for_training()
    aliases = find_aliases(sources)
    given_splits = _read_given_splits(options.splits, found) if isinstance(options.splits, Path) else []
    given_splits = given_splits or _listed_folds(found.cases, options)
    regions, channels = _regions_and_channels(found.cases)
    index_of = partial(PatientIndex.of_cases, aliases=aliases, similar_names=options.similar_names)
    index_of({case.name: case for case in found.cases}, {})  # Any question about the names comes before the work.
    with atomic_folder(folder) as staged:
        converted, skipped = _convert_cases(found, staged, regions, options)
        cases = {case.name: case for case in found.cases if case.name in converted}
        fingerprints = {name: done.fingerprint for name, done in converted.items()}
        needed = {name for split in given_splits for side in split.values() for name in side}
        _drop_copies(staged, copies := find_copies(cases, fingerprints, aliases, needed=needed))
        index = index_of(cases, fingerprints, settled=cases)
        patients = sorted([name for name in names if name not in copies] for names in index.patients)
        patient_of = {name: names[0] for names in patients for name in names}
        test = _write_splits(staged, patients, patient_of, given_splits, options)
        entries = {
            name: {
                "edition": case.edition and case.edition.name,
                "grade": grade_of(case.files[-1]) or (aliases[name].grade if name in aliases else None),
                "patient": patient_of[name],
                "sha256": converted[name].files_digest,
                "given_patient": case.patient,
                "aliases": aliases[name].names if name in aliases else (),
                "mapped_patient": aliases[name].patient if name in aliases else None,
            }
            for name, case in cases.items()
            if name in patient_of
        }
        write_json(staged / SOURCES_FILE, entries)
        conversion = {"settings": _recorded_settings(options, found.cases), "skipped": skipped, "copies": copies}
        write_json(staged / CONVERSION_FILE, conversion)
        described = declare_labels(labels, regions) | {"channel_names": dict(enumerate(channels))}
        if hidden := [
            name for name in entries if cases[name].edition in HIDDEN_VISITS and not converted[name].synthetic
        ]:
            if any(lacks_patient(name, aliases) and not cases[name].patient for name in hidden):
                log.warning("%s", MAPPING_ADVICE)
            else:
                described[MAPPED_KEY] = True
        _write_dataset_json(staged, [cases[name] for name in entries], converted, len(test), patient_of, described)
    held_out = f" {len(test)} cases are held out in imagesTs and labelsTs." if test else ""
    log.info("Converted %d cases of %d patients.%s", len(entries), len(patients), held_out)


def _regions_and_channels(cases: Sequence[Case]) -> tuple[Regions, tuple[str, ...]]:
    """Return those of a dataset that holds all these cases."""
    if not (own := [case for case in cases if case.as_is]):
        return regions_of({tissue for case in cases if case.scheme for tissue in case.scheme.labels.values()}), CHANNELS
    if others := [case for case in cases if not case.as_is]:
        raise MMSCAError(f"{own[0].name} has other sequences and labels than {others[0].name}. Convert each by itself.")
    assert own[0].scheme
    return own[0].scheme.regions, own[0].channels


def _convert_cases(
    found: FoundCases, dataset: Path, regions: Regions, options: ConversionOptions
) -> tuple[dict[str, _Converted], dict[str, str]]:
    """Convert the cases. Return the valid ones, and the problem of each of the others."""
    for folder in ("imagesTr", "labelsTr"):
        (dataset / folder).mkdir()
    if found.held_out:
        log.warning("Leaving out %d cases that a source holds out for testing.", len(found.held_out))
    if found.unlabelled:
        log.warning(
            "Leaving out %d cases that have no mask: %s.", len(found.unlabelled), format_names(found.unlabelled)
        )
    work = partial(
        _convert_case,
        dataset,
        values=np.array(values_by_tissue(dataset_labels(regions)), np.uint8),
        with_asymmetry=has_several_origins({case.name: case for case in found.cases}),
        allow_unprepared=options.allow_unprepared,
    )
    outcomes = try_cases(work, found.cases, title="Converting")
    raise_if_any([str(outcome) for outcome in outcomes if isinstance(outcome, UnexpectedError)])  # Not a case's fault.
    by_name = {case.name: outcome for case, outcome in zip(found.cases, outcomes, strict=True)}
    converted = {name: outcome for name, outcome in by_name.items() if isinstance(outcome, _Converted)}
    problems = dict(sorted((found.problems | {n: str(e) for n, e in by_name.items() if n not in converted}).items()))
    contradicted = _scheme_is_contradicted(found.cases, outcomes)
    if problems and (not options.skip_bad or not converted or contradicted):
        advice = "" if options.skip_bad or contradicted else "--skip-bad leaves bad cases out."
        if any(isinstance(outcome, UnknownLabelError) for outcome in outcomes):
            flags = "--edition or --label-map, once for each source, with auto where its names are right"
            advice = f"If a source has other labels than its names say, give {flags}. {advice}"
        if found.incomplete and not options.allow_missing:
            advice += " --allow-missing keeps those that only lack a sequence, for MMSCATrainer_robust."
        raise_if_any(list(problems.values()), advice=advice)
    if not converted:
        raise MMSCAError(found.why_no_mask())
    for problem in problems.values():
        log.warning("Skipped: %s", problem)
    return converted, problems


def _scheme_is_contradicted(cases: Sequence[Case], outcomes: Sequence[object]) -> bool:
    """Return whether many masks contradict a scheme. Skipping them would keep only mislabelled cases without ET."""
    schemes = [case.scheme and case.scheme.name for case in cases]
    failures = Counter(scheme for scheme, o in zip(schemes, outcomes, strict=True) if isinstance(o, UnknownLabelError))
    return any(count > 1 and count > schemes.count(scheme) / 4 for scheme, count in failures.items())


def _convert_case(
    dataset: Path, case: Case, *, values: np.ndarray, with_asymmetry: bool, allow_unprepared: bool
) -> _Converted:
    scan, tissues = read_labelled(case)
    unprepared = require_prepared_case(case, scan, allow=allow_unprepared)
    grid = next(iter(scan.values()))
    *images, labels = case_files(dataset, case.name, channels=len(case.channels))
    renumbered = values[tissues] if values[Tissue.CYST] not in (Tissue.NECROSIS, Tissue.CYST) else tissues
    labels.write_bytes(compress(image := grid.image_of(renumbered, in_mm=True)))
    for channel, target in zip(case.channels, images, strict=True):
        if channel in scan and not case.stack and _can_copy(scan[channel], like=image):
            shutil.copyfile(case.images[channel], target)
        else:
            voxels = scan[channel].voxels if channel in scan else np.zeros(tissues.shape, np.uint8)
            target.write_bytes(compress(grid.image_of(voxels, in_mm=True)))
    return _Converted(
        fingerprint=fingerprint_scan(scan, with_asymmetry=with_asymmetry),
        files_digest=case.digest(),
        synthetic=grid.header["descrip"] == PHANTOM_DESCRIPTION,
        absent=[channel for channel in case.channels if channel not in scan],
        unprepared=unprepared,
    )


def _can_copy(volume: Volume, *, like: Nifti1Image) -> bool:
    """Return whether the file can be copied as it is. nnU-Net rejects a case whose headers differ even by rounding."""
    same_zooms = volume.header.get_zooms() == like.header.get_zooms()
    return volume.verbatim and same_zooms and np.array_equal(volume.header.get_best_affine(), like.affine)


def _write_dataset_json(
    dataset: Path,
    cases: Sequence[Case],
    converted: Mapping[str, _Converted],
    held_out: int,
    patient_of: Mapping[str, str],
    described: JsonObject,
) -> None:
    synthetic = any(done.synthetic for done in converted.values())
    if absent := {case.name: channels for case in cases if (channels := converted[case.name].absent)}:
        named = [f"{case} ({', '.join(channels)})" for case, channels in absent.items()]
        log.warning("%d cases lack a sequence, which is written as zeros: %s.", len(absent), format_names(named))
    if unprepared := {case.name: causes for case in cases if (causes := converted[case.name].unprepared)}:
        named = [f"{case} ({', '.join(causes)})" for case, causes in unprepared.items()]
        log.warning("%d cases are not prepared as BraTS's are: %s.", len(unprepared), format_names(named))
    editions = ", ".join(sorted({case.edition.name if case.edition else "other" for case in cases}))
    scans = Counter(patient_of.values())
    generate_dataset_json(
        str(dataset),
        num_training_cases=len(cases) - held_out,
        file_ending=".nii.gz",
        description="Synthetic phantoms" if synthetic else f"BraTS {editions}",
        license="The terms of each source apply.",
        converted_by="nnunet-mmmsca",
        overwrite_image_reader_writer="NibabelIOWithReorient",  # Editions store their voxels in different orientations.
        synthetic=synthetic,
        **{PATIENTS_KEY: {name: patient for name, patient in patient_of.items() if scans[patient] > 1}},
        **({ABSENT_KEY: absent} if absent else {}),
        **({UNPREPARED_KEY: unprepared} if unprepared else {}),
        **described,
    )


def _read_given_splits(file: Path, found: FoundCases) -> list[Split]:
    """Read the user's splits, with the case names spelt as in the sources."""
    known = {name.casefold(): name for name in (*(case.name for case in found.cases), *found.problems)}
    given = read_splits(file)
    named = {name for split in given for side in split.values() for name in side}
    if unknown := [official_name(name) for name in named if name.casefold() not in known]:
        raise MMSCAError(f"{file} names cases that the sources do not hold: {format_names(unknown)}.")
    return [{side: [known[name.casefold()] for name in names] for side, names in split.items()} for split in given]


def _listed_folds(cases: Sequence[Case], options: ConversionOptions) -> list[Split]:
    """Return the folds that a datalist gives its cases, unless the options ask for others."""
    if options.splits or options.test_fraction or all(case.fold is None for case in cases):
        return []
    if unlisted := [case.name for case in cases if case.fold is None]:
        raise MMSCAError(
            f"The datalist's folds leave out {format_names(unlisted, limit=3)}. Add them to it, or give --splits."
        )
    return [
        {
            "train": [case.name for case in cases if case.fold != fold],
            "val": [case.name for case in cases if case.fold == fold],
        }
        for fold in sorted({case.fold for case in cases if case.fold is not None} - {TRAINS_IN_ALL_FOLDS})
    ]


def _drop_copies(dataset: Path, copies: Mapping[str, str]) -> None:
    for name in copies:
        for file in case_files(dataset, name):
            file.unlink(missing_ok=True)  # A task may have fewer channels.
    if pairs := [f"{name} (as {used})" for name, used in copies.items()]:
        log.warning(
            "%d scans are already there under another name, and are used once: %s.", len(pairs), format_names(pairs)
        )


def _write_splits(
    dataset: Path,
    patients: Patients,
    patient_of: Mapping[str, str],
    given: list[Split],
    options: ConversionOptions,
) -> list[str]:
    """Write the folds, move the test cases to `imagesTs` and `labelsTs`, and return their names."""
    drawn = split_by_share(patients, PAPER_SHARES if options.splits == "paper" else {"test": options.test_fraction})
    sides = {side: sorted(name for names in group for name in names) for side, group in drawn.items()}
    if given:
        origin = options.splits or "the datalist"
        folds = [{side: [name for name in names if name in patient_of] for side, names in s.items()} for s in given]
        if not all(names for fold in folds for names in fold.values()):
            raise MMSCAError(f"Without the bad cases, a fold of {origin} would have an empty side.")
        leaks = [
            f"A fold of {origin} leaks a patient. {leak}" for leak in describe_leaks(folds, patient_of.__getitem__)
        ]
        if not options.allow_leaks:
            raise_if_any(leaks, advice="That inflates the scores. Fix the file, or give --allow-leaks to keep it.")
        for leak in leaks:
            log.warning("%s", leak)
        if unused := patient_of.keys() - {name for fold in folds for names in fold.values() for name in names}:
            log.warning("No fold of %s uses %s.", origin, format_names(unused))
    elif options.splits == "paper":
        folds = [{"train": sides["train"], "val": sides["val"]}]
    else:
        folds = make_splits(drawn["train"]) if len(drawn["train"]) > 1 else []
    if folds:
        write_json(dataset / "splits_final.json", folds)
    for name in sides["test"]:
        for file, target in zip(case_files(dataset, name), case_files(dataset, name, "Ts"), strict=True):
            if file.exists():
                target.parent.mkdir(exist_ok=True)
                file.rename(target)
    return sides["test"]


def _recorded_settings(options: ConversionOptions, cases: Sequence[Case]) -> JsonObject:
    """Return the non-default options that affect the dataset. A splits file is recorded as a digest of its content."""
    settings = asdict(options) | dict.fromkeys(("skip_bad", "allow_unprepared", "allow_leaks", "similar_names"))
    if isinstance(options.splits, Path):
        settings["splits"] = format_1_digest(str(read_splits(options.splits)))
    settings["folds"] = (folds := _listed_folds(cases, options)) and digest(folds)
    return {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items() if value}


def was_made_from(dataset: Path, sources: Sequence[Source], options: ConversionOptions) -> bool:
    """Return whether the dataset came from exactly these files, patients and settings, wherever the files are now."""
    recorded = {official_name(name): entry for name, entry in read_json(dataset / SOURCES_FILE).items()}
    conversion, found = read_conversion(dataset), find_labelled(sources, options, converted=True).for_training().cases
    left_out = conversion["skipped"].keys() | conversion["copies"].keys()
    cases = {case.name: case for case in found if case.name not in left_out}
    if conversion["settings"] != _recorded_settings(options, found) or recorded.keys() != cases.keys():
        return False
    index = PatientIndex.of_cases(cases, {}, find_aliases(sources), similar_names=options.similar_names, settled=cases)
    joined = any(len({recorded[name].get("patient") for name in names}) > 1 for names in index.patients)
    if joined and not options.allow_leaks:  # Older datasets record no patients, and pass.
        return False

    def is_usable(case: Case) -> bool:
        require_prepared_case(case, read_labelled(case)[0], allow=options.allow_unprepared)
        return True

    if True in try_cases(is_usable, [case for case in found if case.name in conversion["skipped"]], title="Checking"):
        return False
    digests = map_cases(Case.digest, list(cases.values()), title="Checking")
    return digests == [recorded[name]["sha256"] for name in cases]
