"""Reading a MONAI datalist: a JSON file that lists each case's images, its label and its fold."""

from pathlib import Path

from nnunet_mmmsca.brats.editions import CHANNELS, official_name
from nnunet_mmmsca.brats.layouts import CaseFiles
from nnunet_mmmsca.brats.names import BARE_MASK, MASK, STACK, as_bids, classify_file, image_stem
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.utils.files import JsonObject, read_json

TRAINS_IN_ALL_FOLDS = -1
_SECTIONS = ("training", "validation", "test", "testing")


def read_datalist(file: Path) -> list[CaseFiles]:
    """Return the cases. Paths start at the file's folder. A `validation` list is the one fold, unless there are any."""
    content = read_json(file)
    groups: list[CaseFiles] = []
    try:
        sections = {name: content.get(name) or [] for name in _SECTIONS}
        entries = {name: [e if isinstance(e, dict) else {"image": e} for e in each] for name, each in sections.items()}
        has_folds = any("fold" in entry for entry in entries["training"])
        for section, listed in entries.items():
            for entry in listed:
                groups.append(group := _case(entry, file))
                group.held_out = section.startswith("test") or (section == "validation" and has_folds)
                if not group.held_out and has_folds:
                    group.fold = int(entry.get("fold", TRAINS_IN_ALL_FOLDS))
                elif not group.held_out and any("label" in each for each in entries["validation"]):
                    group.fold = 0 if section == "validation" else TRAINS_IN_ALL_FOLDS
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        groups = []
    if not groups:
        raise MMSCAError(
            f'{file} is not a MONAI datalist like {{"training": [{{"image": [...], "label": ..., "fold": 0}}]}}.'
        )
    return groups


def _case(entry: JsonObject, file: Path) -> CaseFiles:
    """Name a case after its first image. The images' names say which sequence each is, as MONAI fixes no order."""
    listed = [entry["image"]] if isinstance(entry["image"], str) else entry["image"]
    paths = [file.parent / each.replace("\\", "/") for each in listed]
    named = [(each := classify_file(path, file.parent)) and as_bids(each) for path in paths]
    if len(paths) == 1 and named[0] and named[0].role == STACK:
        group = CaseFiles(official_name(named[0].case), paths[0].parent, {STACK: paths})
    elif unnamed := [path for path, each in zip(paths, named, strict=True) if not each or each.role not in CHANNELS]:
        raise MMSCAError(
            f"{file} lists {image_stem(unnamed[0].name) or unnamed[0].name}, whose name does not say which sequence it "
            "is. List the cases in a CSV with the columns case,t1,t1ce,t2,flair,seg."
        )
    else:
        files = list(filter(None, named))
        group = CaseFiles(official_name(files[0].case), files[0].folder)
        for each in files:
            group.add(each.role, each.path)
    if label := entry.get("label"):
        mask = file.parent / label.replace("\\", "/")
        classified = classify_file(mask, file.parent)
        group.add(MASK if classified and classified.role == MASK else BARE_MASK, mask)
    return group
