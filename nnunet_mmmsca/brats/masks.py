"""Finding the masks in a source of references or predictions."""

from dataclasses import dataclass
from pathlib import Path

from nnunet_mmmsca.brats.editions import CHANNELS, Edition, LesionRule, edition_named, edition_of, official_name
from nnunet_mmmsca.brats.labelling import LabelResolver
from nnunet_mmmsca.brats.layouts import Group, extends_a_case, merge
from nnunet_mmmsca.brats.names import BARE_MASK, MASK, classify, image_stem
from nnunet_mmmsca.brats.schemes import Scheme, named_scheme
from nnunet_mmmsca.brats.sources import Source
from nnunet_mmmsca.errors import MMSCAError, raise_if_any


@dataclass(frozen=True)
class Mask:
    path: Path
    scheme: Scheme
    edition: Edition | None = None  # If it is known to be another than the case's name suggests.


def find_masks(source: Source, *, labels: str | None = None, flag: str, predicted: bool = False) -> dict[str, Mask]:
    """By case: the masks of a download, and `CASE.nii.gz` in the source itself. `flag` names what gives `labels`."""
    groups = _with_masks(source, predicted=predicted)
    if not groups:
        raise MMSCAError(f"{source.given} holds no mask named like CASE.nii.gz or CASE_seg.nii.gz.")
    paths, edition = _one_each(groups), edition_named(labels) if labels else None
    given = named_scheme(labels, predicted=predicted) if labels else None
    resolver, masks = LabelResolver(groups, given=given, flag=flag, predicted=predicted, any_name=True), {}
    for group in groups:
        if (scheme := resolver.scheme(group)) is None:
            raise MMSCAError(
                f"Cannot tell what the labels in {paths[group.name].parent} mean: there is no dataset.json, and BraTS "
                f"(1 necrosis, 2 oedema) and nnU-Net use 1 and 2 the other way round. Say which with {flag}."
            )
        own_rule = edition if edition and edition.lesions != LesionRule() else None
        masks[group.name] = Mask(paths[group.name], scheme, own_rule)
    return dict(sorted(masks.items()))


def _with_masks(source: Source, *, predicted: bool) -> list[Group]:
    """Beside a download's own mask, `CASE.nii.gz` is an old prediction. Among references it is passed over."""
    groups = merge(source.groups)
    masked = {key: group for key, group in groups.items() if group.masks}
    loose = {path: stem for path in source.files if source.path in (path, path.parent) and (stem := _bare_stem(path))}
    if predicted and loose:
        masked = {key: group for key, group in masked.items() if MASK in group.files}
    if masked:
        loose = {
            path: stem
            for path, stem in loose.items()
            if (edition_of(stem) or stem.casefold() in groups)
            and not extends_a_case(stem, groups)
            and (predicted or stem.casefold() not in masked)
        }
    bare = [
        Group(official_name(stem), path.parent, {MASK if stem.casefold() in masked else BARE_MASK: [path]})
        for path, stem in loose.items()
    ]
    return list(merge([*masked.values(), *bare]).values())


def _bare_stem(path: Path) -> str | None:
    named = classify(path, path.parent)
    return None if named and named.role in (*CHANNELS, MASK, BARE_MASK) else image_stem(path.name)


def _one_each(groups: list[Group]) -> dict[str, Path]:
    paths, problems = {}, []
    for group in groups:
        try:
            paths[group.name] = group.only(group.mask_role)
        except MMSCAError as error:
            problems.append(str(error))
    raise_if_any(problems)
    return paths
