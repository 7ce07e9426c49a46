"""Placing converted cases: in folds, in the test set or, as copies, nowhere."""

import logging
from collections.abc import Mapping
from pathlib import Path

from nnunet_mmmsca.brats import splits
from nnunet_mmmsca.brats.cases import Found
from nnunet_mmmsca.brats.editions import CHANNELS, official_name
from nnunet_mmmsca.brats.options import ConversionOptions
from nnunet_mmmsca.errors import MMSCAError, listed, raise_if_any
from nnunet_mmmsca.files import write_json

log = logging.getLogger(__name__)


def own_splits(file: Path, found: Found) -> list[splits.Split]:
    """Spelt as the sources spell the cases."""
    known = {name.casefold(): name for name in (*(case.name for case in found.cases), *found.problems)}
    given = splits.read_splits(file)
    named = {name for split in given for side in split.values() for name in side}
    if unknown := [official_name(name) for name in named if name.casefold() not in known]:
        raise MMSCAError(f"{file} names cases that the sources do not hold: {listed(unknown)}.")
    return [{side: [known[name.casefold()] for name in names] for side, names in split.items()} for split in given]


def case_files(dataset: Path, name: str, part: str = "Tr") -> list[Path]:
    images = [dataset / f"images{part}" / f"{name}_{channel:04d}.nii.gz" for channel in range(len(CHANNELS))]
    return [*images, dataset / f"labels{part}" / f"{name}.nii.gz"]


def drop_copies(dataset: Path, copies: Mapping[str, str]) -> None:
    for name in copies:
        for file in case_files(dataset, name):
            file.unlink()
    if pairs := [f"{name} (as {used})" for name, used in copies.items()]:
        log.warning("%d scans are already there under another name, and are used once: %s.", len(pairs), listed(pairs))


def split(
    dataset: Path,
    patients: splits.Patients,
    patient_of: Mapping[str, str],
    own: list[splits.Split],
    options: ConversionOptions,
) -> list[str]:
    """Writes the folds, and returns the cases that it has moved to the test set."""
    drawn = splits.draw(patients, splits.PAPER_SHARES if options.splits == "paper" else {"test": options.test_fraction})
    sides = {side: sorted(name for names in group for name in names) for side, group in drawn.items()}
    if own:
        folds = [{side: [name for name in names if name in patient_of] for side, names in s.items()} for s in own]
        if not all(names for fold in folds for names in fold.values()):
            raise MMSCAError(f"Without the bad cases, a fold of {options.splits} would have an empty side.")
        leaks = [f"{options.splits} leaks a patient. {leak}" for leak in splits.leaks(folds, patient_of.__getitem__)]
        if not options.allow_leaks:
            raise_if_any(leaks, advice="That inflates the scores. Mend the file, or give --allow-leaks to keep it.")
        for leak in leaks:
            log.warning("%s", leak)
        if unused := patient_of.keys() - {name for fold in folds for names in fold.values() for name in names}:
            log.warning("No fold of %s uses %s.", options.splits, listed(unused))
    elif options.splits == "paper":
        folds = [{"train": sides["train"], "val": sides["val"]}]
    else:
        folds = splits.make_splits(drawn["train"]) if len(drawn["train"]) > 1 else []
    if folds:
        write_json(dataset / "splits_final.json", folds)
    for name in sides["test"]:
        for file, target in zip(case_files(dataset, name), case_files(dataset, name, "Ts"), strict=True):
            target.parent.mkdir(exist_ok=True)
            file.rename(target)
    return sides["test"]
