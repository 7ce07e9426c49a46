"""Finding the masks in a folder of references or predictions."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from nnunet_mmmsca.brats.cases import FILE_NAME, files_below
from nnunet_mmmsca.brats.editions import MASK_SUFFIX, edition_of
from nnunet_mmmsca.brats.schemes import Scheme, folder_scheme, named_scheme
from nnunet_mmmsca.errors import MMSCAError, raise_if_any

_BARE = re.compile(r"(?P<case>[^.].*)\.nii(\.gz)?", re.IGNORECASE)


@dataclass(frozen=True)
class Mask:
    path: Path
    scheme: Scheme


def find_masks(source: Path, *, labels: str | None = None, flag: str) -> dict[str, Mask]:
    """By case: `CASE.nii.gz` in `source` itself and, as in a download, `CASE_seg.nii.gz` at any depth."""
    paths = _mask_paths(source)
    if labels:
        scheme = named_scheme(labels, flag=flag)
        return {case: Mask(path, scheme) for case, path in paths.items()}
    official = {
        case: Mask(path, Scheme.of_edition(edition))
        for case, path in paths.items()
        if FILE_NAME.fullmatch(path.name) and (edition := edition_of(case))
    }
    if others := {case: path for case, path in paths.items() if case not in official}:
        scheme = folder_scheme(source if source.is_dir() else source.parent, others, flag=flag)
        return official | {case: Mask(path, scheme) for case, path in others.items()}
    return official


def _mask_paths(source: Path) -> dict[str, Path]:
    if not source.exists():
        raise MMSCAError(f"{source} does not exist.")
    found = defaultdict(list)
    for path in [source] if source.is_file() else files_below(source):
        if match := FILE_NAME.fullmatch(path.name):
            if match["suffix"].lower() == MASK_SUFFIX:
                found[match["case"]].append(path)
        elif source in (path, path.parent) and (match := _BARE.fullmatch(path.name)):
            found[match["case"]].append(path)
    if not found:
        raise MMSCAError(f"{source} holds no mask named like CASE.nii.gz or CASE_seg.nii.gz.")
    raise_if_any([f"{case} has two masks: {paths[0]} and {paths[1]}." for case, paths in found.items() if paths[1:]])
    return {case: paths[0] for case, paths in sorted(found.items())}
