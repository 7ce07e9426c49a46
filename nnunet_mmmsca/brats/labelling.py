"""The one resolver of what the values in a mask mean, for training and for scoring.

The evidence is a flag, the header of a mask from `mmsca predict`, the mask's name, and a `dataset.json`.
"""

import functools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nnunet_mmmsca.brats.descriptions import dataset_folder, nearest_dataset
from nnunet_mmmsca.brats.editions import DECATHLON, EDITIONS, GLIOMA, POST_TREATMENT, Edition, edition_of
from nnunet_mmmsca.brats.layouts import Group
from nnunet_mmmsca.brats.marks import Mark, checksum, read_mark
from nnunet_mmmsca.brats.names import MASK
from nnunet_mmmsca.brats.schemes import Scheme, read_scheme
from nnunet_mmmsca.brats.volumes import Volume
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.files import read_json

SAMPLED_MASKS = 8
_OF_REFERENCES = ("labelsTr", "labelsTs", "gt_segmentations")
_UNTIL_2021 = EDITIONS[0].labels


class LabelConflictError(MMSCAError):
    """Two pieces of evidence give one value different meanings."""


class LabelResolver:
    """For the groups of one source. No case is judged by its own values: low-grade cases lack the enhancing label.

    Args:
        given: The scheme that a flag states.
        flag: What to call that flag in a message.
        predicted: Whether the masks are known to be a model's.
        any_name: Whether a label 4 shows BraTS's labels also under names that are not BraTS's.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        *,
        given: Scheme | None = None,
        flag: str = "a flag",
        predicted: bool = False,
        any_name: bool = False,
    ) -> None:
        self._groups, self.given, self._flag = [group for group in groups if group.masks], given, flag
        self._predicted, self._any_name = predicted, any_name
        self._declared = functools.cache(self._read_declared)
        self._evidence: dict[Path, tuple[Mark | None, dict[str, Scheme]]] = {}

    def edition(self, group: Group) -> Edition | None:
        named = edition_of(group.name)
        return POST_TREATMENT if named is GLIOMA and self._is_post_treatment else named

    def scheme(self, group: Group) -> Scheme | None:
        """None if nothing tells. A flag chooses between pieces that disagree, but cannot overrule them all."""
        mask, (mark, evidence) = group.masks[0], self._gather(group)
        if mark:
            header, others = Scheme.of_edition(mark.edition), (*evidence.values(), self.given)
            if any(other and other.contradicts(header) for other in others) and _is_unedited(mask, mark):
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

    def _gather(self, group: Group) -> tuple[Mark | None, dict[str, Scheme]]:
        """The header's mark, and the other evidence by what a message calls it."""
        if (mask := group.masks[0]) not in self._evidence:
            evidence, edition = {}, self.edition(group)
            if (folder := dataset_folder(mask.parent, case=group.name)) and (
                declared := self._declared(folder / "dataset.json", mask.parent.name in _OF_REFERENCES)
            ):
                evidence[str(folder / "dataset.json")] = declared
            if edition is DECATHLON and not evidence and mask.parent.name == "labelsTr":
                evidence["its name"] = Scheme.of_edition(DECATHLON)
            elif edition and edition.suffixes and MASK in group.files:  # CASE.nii.gz may have been renumbered.
                evidence["its name"] = Scheme.of_edition(edition)
                # One that lies further off is not enough to go by, but is enough to doubt the name.
                if not folder and (further := nearest_dataset(mask.parent)):
                    declared = self._declared(further / "dataset.json", False)
                    if declared and declared.is_brats and declared.contradicts(evidence["its name"]):
                        evidence[str(further / "dataset.json")] = declared
            self._evidence[mask] = read_mark(mask), evidence
        return self._evidence[mask]

    def _read_declared(self, file: Path, of_references: bool) -> Scheme | None:
        """Other tools write a `dataset.json` too. nnU-Net puts the plans beside the one of its predictions."""
        if not isinstance(content := read_json(file), dict) or "labels" not in content:
            return None
        predicted = not of_references and (self._predicted or file.with_name("plans.json").exists())
        scheme = read_scheme(file, predicted=predicted)
        # Labels such as "class 1" name no tissue, and so cannot contradict a flag that does.
        return None if self.given and self.given.is_brats and not scheme.is_brats else scheme

    @staticmethod
    def _conflict(mask: Path, evidence: dict[str, Scheme], remedy: str) -> LabelConflictError:
        claims = "; ".join(f"{scheme.describe()} by {source}" for source, scheme in evidence.items())
        return LabelConflictError(f"The evidence on the labels of {mask} disagrees: {claims}. {remedy}")

    @functools.cached_property
    def _by_label_4(self) -> Scheme | None:
        """The first mask with enhancing tumour decides, and any later one that contradicts it is an error.

        Tasks since 2023, such as the paediatric one, also have a label 4, and are named `BraTS-…`.
        """
        unknown = [group for group in self._groups if self._gather(group) == (None, {})]
        for group in unknown:
            early = (edition := edition_of(group.name)) and edition.labels == _UNTIL_2021
            if not (early or self._any_name) or group.name.lower().startswith("brats-"):
                return None
        values = next((each for each in _values_in(unknown) if max(each, default=0) >= 3), set())
        name = "BraTS 2017–2021, which the first mask with enhancing tumour suggests,"
        return replace(Scheme.of_edition(EDITIONS[0]), name=name) if {4} <= values <= {1, 2, 4} else None

    @functools.cached_property
    def _is_post_treatment(self) -> bool:
        """Whether cases that are named as in 2023 are 2024's: most masks use 4, and not in place of 3."""
        groups = [group for group in self._groups if edition_of(group.name) is GLIOMA and MASK in group.files]
        sample = groups[:: max(1, len(groups) // SAMPLED_MASKS)]
        with_4 = [values for values in _values_in(sample if len(sample) > 1 else []) if 4 in values]
        return any(3 in values for values in with_4) and len(with_4) > len(sample) / 2


def _is_unedited(mask: Path, mark: Mark) -> bool:
    return checksum(Volume.read(mask).voxels) == mark.checksum


def _values_in(groups: Iterable[Group]) -> Iterable[set[float]]:
    for group in groups:
        with suppress(MMSCAError):  # It is reported with its case.
            yield Volume.read(group.masks[0]).label_values()
