"""Finding masks, and resolving what their label values mean, for both training and scoring.

The evidence is a flag, the header of a mask from `mmsca predict`, the mask's name, and a `dataset.json`.
"""

import functools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nnunet_mmmsca.brats.dataset_json import dataset_folder, nearest_dataset
from nnunet_mmmsca.brats.editions import (
    CHANNELS,
    DECATHLON,
    EDITIONS,
    GLIOMA,
    POST_TREATMENT,
    Edition,
    LesionRule,
    edition_named,
    edition_of,
    official_name,
)
from nnunet_mmmsca.brats.layouts import CaseFiles, extends_a_case, merge_cases
from nnunet_mmmsca.brats.mask_header import MaskHeader, read_mask_header, voxel_checksum
from nnunet_mmmsca.brats.names import BARE_MASK, MASK, classify_file, image_stem
from nnunet_mmmsca.brats.schemes import LabelScheme, parse_scheme, read_scheme
from nnunet_mmmsca.brats.sources import Source
from nnunet_mmmsca.brats.volumes import Volume
from nnunet_mmmsca.errors import MMSCAError, raise_if_any
from nnunet_mmmsca.utils.files import read_json

SAMPLED_MASKS = 8
_REFERENCE_FOLDERS = ("labelsTr", "labelsTs", "gt_segmentations")
_UNTIL_2021 = EDITIONS[0].labels


class LabelConflictError(MMSCAError):
    """Two pieces of evidence give one value different meanings."""


class LabelResolver:
    """Resolves the label schemes of one source. No case decides its own: low-grade cases lack the enhancing label.

    Args:
        given: The scheme that a flag states.
        flag: What to call that flag in a message.
        predicted: Whether the masks are known to be a model's.
        any_name: Whether a label 4 implies BraTS's labels even if the cases do not have BraTS names.
    """

    def __init__(
        self,
        groups: Sequence[CaseFiles],
        *,
        given: LabelScheme | None = None,
        flag: str = "a flag",
        predicted: bool = False,
        any_name: bool = False,
    ) -> None:
        self._groups, self.given, self._flag = [group for group in groups if group.masks], given, flag
        self._predicted, self._any_name = predicted, any_name
        self._declared = functools.cache(self._read_declared)
        self._evidence: dict[Path, tuple[MaskHeader | None, dict[str, LabelScheme]]] = {}

    def edition(self, group: CaseFiles) -> Edition | None:
        named = edition_of(group.name)
        return POST_TREATMENT if named is GLIOMA and self._is_post_treatment else named

    def scheme(self, group: CaseFiles) -> LabelScheme | None:
        """Return the case's scheme, or None without evidence. A flag settles a conflict, but cannot overrule all."""
        mask, (written, evidence) = group.masks[0], self._gather(group)
        if written:
            header, others = LabelScheme.of_edition(written.edition), (*evidence.values(), self.given)
            if any(other and other.contradicts(header) for other in others) and _is_unedited(mask, written):
                evidence = {"its header": header}  # The checksum proves it, wherever the mask has been put.
            elif not self.given:  # An edited mask may have been renumbered.
                evidence = {"its header, though it was edited since": header} | evidence
        if self.given:
            if evidence and all(self.given.contradicts(scheme, erasing=True) for scheme in evidence.values()):
                raise self._conflict(
                    mask,
                    {self._flag: self.given} | evidence,
                    "Leave the flag out, or give auto for such a source. If the flag is right, name the masks "
                    "masks/CASE.nii.gz, away from any dataset.json.",
                )
            return self.given
        if not evidence:
            return self._by_label_4
        first, *rest = evidence.values()
        if any(one.contradicts(other) for one in evidence.values() for other in rest):
            raise self._conflict(mask, evidence, f"Say which is right with {self._flag}.")
        return next((other for other in rest if other.labels.items() > first.labels.items()), first)

    def _gather(self, group: CaseFiles) -> tuple[MaskHeader | None, dict[str, LabelScheme]]:
        """Return the header that `mmsca predict` wrote, if any, and the other evidence by its name in messages."""
        if (mask := group.masks[0]) not in self._evidence:
            evidence, edition = {}, self.edition(group)
            if (folder := dataset_folder(mask.parent, case=group.name)) and (
                declared := self._declared(folder / "dataset.json", mask.parent.name in _REFERENCE_FOLDERS)
            ):
                evidence[str(folder / "dataset.json")] = declared
            if edition is DECATHLON and not evidence and mask.parent.name == "labelsTr":
                evidence["its name"] = LabelScheme.of_edition(DECATHLON)
            elif edition and edition.suffixes and MASK in group.files:  # CASE.nii.gz may have been renumbered.
                evidence["its name"] = LabelScheme.of_edition(edition)
                # A dataset.json further up cannot decide the scheme, but it can contradict the name.
                if not folder and (further := nearest_dataset(mask.parent)):
                    declared = self._declared(further / "dataset.json", False)
                    if declared and declared.is_brats and declared.contradicts(evidence["its name"]):
                        evidence[str(further / "dataset.json")] = declared
            self._evidence[mask] = read_mask_header(mask), evidence
        return self._evidence[mask]

    def _read_declared(self, file: Path, of_references: bool) -> LabelScheme | None:
        """Return the scheme in a `dataset.json`, or None for another tool's. One beside plans is of predictions."""
        if not isinstance(content := read_json(file), dict) or "labels" not in content:
            return None
        predicted = not of_references and (self._predicted or file.with_name("plans.json").exists())
        scheme = read_scheme(file, predicted=predicted)
        # Labels such as "class 1" name no tissue, and so cannot contradict a flag that does.
        return None if self.given and self.given.is_brats and not scheme.is_brats else scheme

    @staticmethod
    def _conflict(mask: Path, evidence: dict[str, LabelScheme], remedy: str) -> LabelConflictError:
        claims = "; ".join(f"{scheme.describe()} by {source}" for source, scheme in evidence.items())
        return LabelConflictError(f"The evidence on the labels of {mask} disagrees: {claims}. {remedy}")

    @functools.cached_property
    def _by_label_4(self) -> LabelScheme | None:
        """The scheme that label 4 implies. The first mask with enhancing tumour decides; later ones must agree.

        Tasks since 2023, such as the paediatric one, also have a label 4, and are named `BraTS-…`.
        """
        unknown = [group for group in self._groups if self._gather(group) == (None, {})]
        for group in unknown:
            early = (edition := edition_of(group.name)) and edition.labels == _UNTIL_2021
            if not (early or self._any_name) or group.name.lower().startswith("brats-"):
                return None
        values = next((each for each in _values_in(unknown) if max(each, default=0) >= 3), set())
        name = "BraTS 2017–2021, which the first mask with enhancing tumour suggests,"
        return replace(LabelScheme.of_edition(EDITIONS[0]), name=name) if {4} <= values <= {1, 2, 4} else None

    @functools.cached_property
    def _is_post_treatment(self) -> bool:
        """Whether cases that are named as in 2023 are 2024's: most masks use 4, and not in place of 3."""
        groups = [group for group in self._groups if edition_of(group.name) is GLIOMA and MASK in group.files]
        sample = groups[:: max(1, len(groups) // SAMPLED_MASKS)]
        with_4 = [values for values in _values_in(sample if len(sample) > 1 else []) if 4 in values]
        return any(3 in values for values in with_4) and len(with_4) > len(sample) / 2


def _is_unedited(mask: Path, written: MaskHeader) -> bool:
    return voxel_checksum(Volume.read(mask).voxels) == written.checksum


def _values_in(groups: Iterable[CaseFiles]) -> Iterable[set[float]]:
    for group in groups:
        with suppress(MMSCAError):  # An unreadable mask is reported later, with its case.
            yield Volume.read(group.masks[0]).label_values()


@dataclass(frozen=True)
class Mask:
    path: Path
    scheme: LabelScheme
    edition: Edition | None = None  # Set if it is known to differ from what the case's name suggests.

    def beside(self, suffix: str) -> Path:
        """Return the path of a file with the mask's name and another suffix."""
        return self.path.with_name(self.path.name.removesuffix(".gz")).with_suffix(suffix)


def find_masks(source: Source, *, labels: str | None = None, flag: str, predicted: bool = False) -> dict[str, Mask]:
    """Return each case's mask: a download's, or `CASE.nii.gz` in the source itself. `flag` is what gives `labels`."""
    groups = _with_masks(source, predicted=predicted)
    if not groups:
        raise MMSCAError(f"{source.given} holds no mask named like CASE.nii.gz or CASE_seg.nii.gz.")
    paths, edition = _one_mask_per_case(groups), edition_named(labels) if labels else None
    given = parse_scheme(labels, predicted=predicted) if labels else None
    resolver, masks = LabelResolver(groups, given=given, flag=flag, predicted=predicted, any_name=True), {}
    for group in groups:
        if (scheme := resolver.scheme(group)) is None:
            raise MMSCAError(
                f"Cannot tell what the labels in {paths[group.name].parent} mean: there is no dataset.json, and BraTS "
                f"(1 necrosis, 2 oedema) and nnU-Net use 1 and 2 the other way round. Say which with {flag}."
            )
        lesion_edition = edition if edition and edition.lesions != LesionRule() else None
        masks[group.name] = Mask(paths[group.name], scheme, lesion_edition)
    return dict(sorted(masks.items()))


def _with_masks(source: Source, *, predicted: bool) -> list[CaseFiles]:
    """Return the cases with a mask. Beside a download's mask, `CASE.nii.gz` is a prediction, never a reference."""
    groups = merge_cases(source.groups)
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
        CaseFiles(official_name(stem), path.parent, {MASK if stem.casefold() in masked else BARE_MASK: [path]})
        for path, stem in loose.items()
    ]
    return list(merge_cases([*masked.values(), *bare]).values())


def _bare_stem(path: Path) -> str | None:
    named = classify_file(path, path.parent)
    return None if named and named.role in (*CHANNELS, MASK, BARE_MASK) else image_stem(path.name)


def _one_mask_per_case(groups: list[CaseFiles]) -> dict[str, Path]:
    paths, problems = {}, []
    for group in groups:
        try:
            paths[group.name] = group.single_file(group.mask_role)
        except MMSCAError as error:
            problems.append(str(error))
    raise_if_any(problems)
    return paths
