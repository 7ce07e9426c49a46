"""Which edition the cases of a source are of, and what the values in their masks mean."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nnunet_mmmsca.brats.editions import DECATHLON, GLIOMA, POST_TREATMENT, Edition, edition_of, require_edition
from nnunet_mmmsca.brats.layouts import Group
from nnunet_mmmsca.brats.marks import checksum, read_mark
from nnunet_mmmsca.brats.names import MASK
from nnunet_mmmsca.brats.schemes import Scheme, dataset_folder, folder_scheme, mapped_scheme
from nnunet_mmmsca.brats.volumes import Volume
from nnunet_mmmsca.errors import MMSCAError

SAMPLED_MASKS = 8


@dataclass(frozen=True)
class Labelling:
    """Either is None if nothing tells."""

    edition: Edition | None
    scheme: Scheme | None
    by_flag: bool = False

    def scheme_of(self, mask: Path) -> Scheme | None:
        """A mask from `mmsca predict` has the labels that its header names, wherever it has been put."""
        if self.by_flag or not (mark := read_mark(mask)):
            return self.scheme
        own = Scheme.of_edition(mark.edition)
        if self.scheme and own.labels.items() <= self.scheme.labels.items():
            return self.scheme
        if self.scheme and checksum(Volume.read(mask).voxels) != mark.checksum:  # It may have been renumbered.
            raise MMSCAError(
                f"{mask} was predicted in the labels of {own.name} and edited since, and {self.scheme.name} has "
                "others. Give such cases as a source of their own, with --edition or --label-map."
            )
        return own


def label_groups(groups: list[Group], *, edition: str | None = None, label_map: str | None = None) -> list[Labelling]:
    """For the groups of one source. No case is judged by its own values: low-grade cases lack the enhancing label."""
    if edition or label_map:
        chosen = require_edition(edition) if edition else None
        scheme = mapped_scheme(label_map) if label_map else Scheme.of_edition(require_edition(str(edition)))
        return [Labelling(chosen or edition_of(group.name), scheme, by_flag=True) for group in groups]
    post_treatment = _is_post_treatment([group for group in groups if edition_of(group.name) is GLIOMA])
    bare: dict[Path, dict[str, Path]] = defaultdict(dict)
    for group in groups:
        if not _is_named_mask(group) and (mask := group.masks[:1]):
            bare[mask[0].parent][group.name] = mask[0]
    described = {folder: folder_scheme(folder, masks) for folder, masks in bare.items()}
    result = []
    for group in groups:
        named = edition_of(group.name)
        named = POST_TREATMENT if named is GLIOMA and post_treatment else named
        if named and _is_named_mask(group):
            result.append(Labelling(named, Scheme.of_edition(named)))
        else:
            result.append(Labelling(named, described[group.masks[0].parent] if group.masks else None))
    return result


def require_one_kind(groups: list[Group], *, edition: str | None, label_map: str | None) -> None:
    """What is given for some cases must not also change the known labels of others."""
    masked = [group for group in groups if group.masks]
    own = [each.scheme if each.scheme and each.scheme.is_only_brats else None for each in label_groups(masked)]
    if all((scheme and scheme.labels) == (own[0] and own[0].labels) for scheme in own):
        return
    for group, known, given in zip(
        masked, own, label_groups(masked, edition=edition, label_map=label_map), strict=True
    ):
        if known and given.scheme and not known.labels.items() <= given.scheme.labels.items():
            raise MMSCAError(
                f"{label_map or edition} would cover cases with different labels, and contradicts {known.name} for "
                f"{group.name}. Name them as separate sources, and give the flag once for each, with auto for this one."
            )


def _is_named_mask(group: Group) -> bool:
    """Whether its mask lies as in a download, or as in one that was sorted into a folder for each sequence.

    Any other, such as `labels/CASE.nii.gz` beside `CASE_0000.nii.gz`, may have been renumbered for nnU-Net.
    """
    if not group.masks or edition_of(group.name) in (None, DECATHLON):
        return False
    return MASK in group.files or ("T1ce" in group.files and not dataset_folder(group.masks[0].parent))


def _is_post_treatment(groups: list[Group]) -> bool:
    """Whether cases that are named as in 2023 are 2024's: most masks use 4, and not in place of 3."""
    masks = [group.masks[0] for group in groups if _is_named_mask(group)]
    sample = masks[:: max(1, len(masks) // SAMPLED_MASKS)]
    with_4 = with_both = 0
    for path in sample if len(sample) > 1 else ():
        with suppress(MMSCAError):  # It is reported with its case.
            voxels = Volume.read(path).voxels
            if (voxels == 4).any():
                with_4, with_both = with_4 + 1, with_both + bool((voxels == 3).any())
    return with_both > 0 and with_4 > len(sample) / 2
