"""Finding masks, and resolving what their label values mean, for both training and scoring.

The evidence is a flag, the header of a mask from `mmsca predict`, the mask's name, and a `dataset.json`.
"""

import functools
import itertools
import operator
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nnunet_mmmsca.brats.dataset_json import dataset_folder, nearest_dataset
from nnunet_mmmsca.brats.editions import (
    CHANNELS,
    DECATHLON,
    GLIOMA,
    LABELS_UNTIL_2021,
    OWN_LABELS,
    Edition,
    choose_editions,
    edition_named,
    edition_of,
    editions_named,
    editions_of,
    official_name,
    require_editions,
)
from nnunet_mmmsca.brats.layouts import CaseFiles, extends_a_case, merge_cases
from nnunet_mmmsca.brats.mask_header import MaskHeader, read_mask_header, voxel_checksum
from nnunet_mmmsca.brats.names import BARE_MASK, MASK, classify_file, image_stem, is_editions_mask
from nnunet_mmmsca.brats.schemes import LabelScheme, parse_scheme, read_scheme
from nnunet_mmmsca.brats.sources import Source
from nnunet_mmmsca.brats.tables import find_dseg_table, read_dseg_table
from nnunet_mmmsca.brats.volumes import Volume
from nnunet_mmmsca.errors import MMSCAError, raise_if_any
from nnunet_mmmsca.utils.files import read_json

SAMPLED_MASKS = 8
_DOWNLOAD = re.compile(r"brats(?:-[a-z]+)?[-_ ]?(?:20)?(2\d)(?!\d)", re.IGNORECASE)
_REFERENCE_FOLDERS = ("labelsTr", "labelsTs", "gt_segmentations")


class LabelConflictError(MMSCAError):
    """Two pieces of evidence give one value different meanings."""


class LabelResolver:
    """Resolves the label schemes of one source. No case decides its own: low-grade cases lack the enhancing label.

    Args:
        given: The scheme that a flag states.
        edition: The year, task or edition that a flag states.
        flag: What to call that flag in a message.
        predicted: Whether the masks are known to be a model's.
        any_name: Whether the masks are only scored. A label 4 then implies BraTS's labels under any name, and
            `edition` may be that of another kind of tumour.
    """

    def __init__(
        self,
        groups: Sequence[CaseFiles],
        *,
        given: LabelScheme | None = None,
        edition: str | None = None,
        flag: str = "a flag",
        predicted: bool = False,
        any_name: bool = False,
    ) -> None:
        self._groups, self._given, self._flag = [group for group in groups if group.masks], given, flag
        self._edition, self._predicted, self._any_name = edition, predicted, any_name
        self._declared, self._uses_label_4 = functools.cache(self._read_declared), functools.cache(self._find_label_4)
        self._evidence: dict[Path, tuple[MaskHeader | None, dict[str, LabelScheme]]] = {}

    def editions(self, group: CaseFiles) -> tuple[Edition, ...]:
        """Return the editions that the case can belong to, oldest first. Several years may share their names."""
        flagged = self._flagged(group)
        # For scoring, a flag such as 2021 states only the labels, and leaves the rule to the names.
        if flagged and not (self._any_name and flagged[0].tumour == "glioma" and self._is_foreign(flagged, group)):
            return self._narrowed(flagged, group)
        return self._narrowed(editions_of(group.name), group)

    def given(self, group: CaseFiles) -> LabelScheme | None:
        """Return the scheme that the flags state for this case."""
        return self._given or _common_scheme(self._narrowed(self._flagged(group), group))

    def _flagged(self, group: CaseFiles) -> tuple[Edition, ...]:
        if not self._edition:
            return ()
        named, wanted = editions_of(group.name), require_editions(self._edition)
        if self._any_name and self._is_foreign(wanted, group):
            return wanted[:1]
        return choose_editions(self._edition, named, case=group.name)

    @staticmethod
    def _is_foreign(editions: Sequence[Edition], group: CaseFiles) -> bool:
        return bool(named := editions_of(group.name)) and not any(edition in named for edition in editions)

    def _narrowed(self, editions: tuple[Edition, ...], group: CaseFiles) -> tuple[Edition, ...]:
        """Narrow down editions that share their names: by the download's folder, by declared labels, and by label 4."""
        if len(editions) < 2:
            return editions
        editions = _named_by_folder(editions, group.folder) or editions
        declared = self._given or (self._described(group)[1] if group.masks else None)
        if declared:
            fitting = (e for e in editions if LabelScheme.of_edition(e).labels.items() >= declared.labels.items())
            editions = tuple(fitting) or tuple(e for e in editions if e.regions == declared.regions) or editions
        with_4 = tuple(edition for edition in editions if 4 in edition.labels)
        return with_4 if with_4 and 4 not in editions[0].labels and self._uses_label_4(editions[0].name) else editions

    def scheme(self, group: CaseFiles) -> LabelScheme | None:
        """Return the case's scheme, or None without evidence. A flag settles a conflict, but cannot overrule all."""
        mask, (written, evidence) = group.masks[0], self._gather(group)
        given = self.given(group)
        if written:
            header, others = LabelScheme.of_edition(written.edition), (*evidence.values(), given)
            if any(other and other.contradicts(header) for other in others) and _is_unedited(mask, written):
                evidence = {"its header": header}  # The checksum proves it, wherever the mask has been put.
            elif not given:  # An edited mask may have been renumbered.
                evidence = {"its header, though it was edited since": header} | evidence
        if given:
            if evidence and all(given.contradicts(scheme, erasing=True) for scheme in evidence.values()):
                raise self._conflict(
                    mask,
                    {self._flag: given} | evidence,
                    "Leave the flag out, or give auto for such a source. If the flag is right, name the masks "
                    "masks/CASE.nii.gz, away from any dataset.json.",
                )
            return given
        if not evidence and MASK in group.files and not _common_scheme(editions := self.editions(group)) and editions:
            meanings = {f"--edition {edition.name}": LabelScheme.of_edition(edition) for edition in editions[:2]}
            claims = "; ".join(f"{scheme.describe()} with {flag}" for flag, scheme in meanings.items())
            raise LabelConflictError(
                f"Several years name their cases like {group.name}, and its masks do not tell which this is: "
                f"{claims}. Say which with {self._flag}."
            )
        if not evidence:
            return self._by_label_4
        first, *rest = evidence.values()
        if any(one.contradicts(other) for one in evidence.values() for other in rest):
            raise self._conflict(mask, evidence, f"Say which is right with {self._flag}.")
        return next((other for other in rest if other.labels.items() > first.labels.items()), first)

    def _gather(self, group: CaseFiles) -> tuple[MaskHeader | None, dict[str, LabelScheme]]:
        """Return the header that `mmsca predict` wrote, if any, and the other evidence by its name in messages."""
        if (mask := group.masks[0]) not in self._evidence:
            (file, declared), editions = self._described(group), self._narrowed(editions_of(group.name), group)
            evidence, named = {str(file): declared} if declared else {}, _common_scheme(editions)
            if DECATHLON in editions and not evidence and mask.parent.name == "labelsTr":
                evidence["its name"] = LabelScheme.of_edition(DECATHLON)
            elif named and editions[0].suffixes and MASK in group.files and is_editions_mask(mask, editions[0]):
                evidence["its name"] = named  # A mask that is called just CASE.nii.gz may have been renumbered.
                # A dataset.json further up cannot decide the scheme, but it can contradict the name.
                if not file and (further := nearest_dataset(mask.parent)):
                    declared = self._declared(further / "dataset.json", False)
                    if declared and declared.is_brats and declared.contradicts(evidence["its name"]):
                        evidence[str(further / "dataset.json")] = declared
            header = read_mask_header(mask)
            self._evidence[mask] = None if header and header.edition is OWN_LABELS else header, evidence
        return self._evidence[mask]

    def _described(self, group: CaseFiles) -> tuple[Path | None, LabelScheme | None]:
        """Return the file that describes the case's mask, a BIDS table or a `dataset.json`, and its scheme."""
        mask = group.masks[0]
        if table := find_dseg_table(mask):
            return table, self._declared(table, True)
        if folder := dataset_folder(mask.parent, case=group.name):
            return (file := folder / "dataset.json"), self._declared(file, mask.parent.name in _REFERENCE_FOLDERS)
        return None, None

    def _read_declared(self, file: Path, of_references: bool) -> LabelScheme | None:
        """Return the scheme in a `dataset.json`, or None for another tool's. One beside plans is of predictions."""
        if file.suffix == ".tsv":
            scheme = LabelScheme.of_names(file.name, read_dseg_table(file))
        elif isinstance(content := read_json(file), dict) and "labels" in content:
            predicted = not of_references and (self._predicted or file.with_name("plans.json").exists())
            scheme = read_scheme(file, predicted=predicted)
        else:
            return None
        # Labels such as "class 1" name no tissue, and so cannot contradict a flag that does.
        names_tissues = self._given.is_brats if self._given else self._edition
        return None if names_tissues and not scheme.is_brats else scheme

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
            early = (edition := edition_of(group.name)) and edition.labels == LABELS_UNTIL_2021
            if not (early or self._any_name) or group.name.lower().startswith("brats-"):
                return None
        values = next((each for each in _values_in(unknown) if max(each, default=0) >= 3), set())
        name = "BraTS 2017–2021, which the first mask with enhancing tumour suggests,"
        return LabelScheme.of_tissues(name, LABELS_UNTIL_2021) if {4} <= values <= {1, 2, 4} else None

    def _find_label_4(self, edition: str) -> bool:
        """Return whether the masks that are named like this edition's use 4, and not in place of 3.

        Most post-treatment gliomas have it, so there one mask is not enough. In the other tasks only a few do.
        """
        named = edition_named(edition)
        groups = [group for group in self._groups if edition_of(group.name) is named and MASK in group.files]
        if named is not GLIOMA:
            return any(values >= {3, 4} for values in itertools.accumulate(_values_in(groups), operator.or_))
        sample = groups[:: max(1, len(groups) // SAMPLED_MASKS)]
        with_4 = [values for values in _values_in(sample if len(sample) > 1 else []) if 4 in values]
        return any(3 in values for values in with_4) and len(with_4) > len(sample) / 2


def _named_by_folder(editions: Sequence[Edition], folder: Path) -> tuple[Edition, ...]:
    """Return the editions whose year and task are in the name of a download's folder, such as BraTS2025-MET-Train."""
    for name in (each.name for each in (folder, *folder.parents[:3])):
        if match := _DOWNLOAD.search(name):
            task = editions[0].task.partition("-")[0]
            return tuple(e for e in editions if e.year.endswith(match[1]) and task.casefold() in name.casefold())
    return ()


def _common_scheme(editions: Sequence[Edition]) -> LabelScheme | None:
    """Return the oldest edition's scheme, or None if another gives one of its values a different meaning."""
    schemes = [LabelScheme.of_edition(edition) for edition in editions]
    return schemes[0] if schemes and not any(schemes[0].contradicts(other) for other in schemes) else None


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
    edition: Edition | None = None  # If unset, the case's name decides.

    def beside(self, suffix: str) -> Path:
        """Return the path of a file with the mask's name and another suffix."""
        return self.path.with_name(self.path.name.removesuffix(".gz")).with_suffix(suffix)


def find_masks(source: Source, *, labels: str | None = None, flag: str, predicted: bool = False) -> dict[str, Mask]:
    """Return each case's mask: a download's, or `CASE.nii.gz` in the source itself. `flag` is what gives `labels`."""
    groups = _with_masks(source, predicted=predicted)
    if not groups:
        raise MMSCAError(f"{source.given} holds no mask named like CASE.nii.gz or CASE_seg.nii.gz.")
    paths, masks, edition = _one_mask_per_case(groups), {}, labels if editions_named(labels or "") else None
    given = parse_scheme(labels, predicted=predicted) if labels and not edition else None
    resolver = LabelResolver(groups, given=given, edition=edition, flag=flag, predicted=predicted, any_name=True)
    for group in groups:
        if (scheme := resolver.scheme(group)) is None:
            raise MMSCAError(
                f"Cannot tell what the labels in {paths[group.name].parent} mean: there is no dataset.json, and BraTS "
                f"(1 necrosis, 2 oedema) and nnU-Net use 1 and 2 the other way round. Say which with {flag}."
            )
        masks[group.name] = Mask(paths[group.name], scheme, next(iter(resolver.editions(group)), None))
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
