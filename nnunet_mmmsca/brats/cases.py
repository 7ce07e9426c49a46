"""The cases in the sources, each with one file for each of its parts."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nnunet_mmmsca.brats.descriptions import described_channels, described_patient
from nnunet_mmmsca.brats.doubts import Neighbours
from nnunet_mmmsca.brats.editions import CHANNELS, DECATHLON_CHANNELS, MASK_SUFFIX, Edition, edition_of, official_name
from nnunet_mmmsca.brats.labelling import Labelling, label_groups, require_one_kind
from nnunet_mmmsca.brats.layouts import Group, merge
from nnunet_mmmsca.brats.names import MASK, STACK, classify, is_case_name, nifti_stem
from nnunet_mmmsca.brats.options import ConversionOptions
from nnunet_mmmsca.brats.schemes import Scheme
from nnunet_mmmsca.brats.sources import Source
from nnunet_mmmsca.errors import MMSCAError

log = logging.getLogger(__name__)

_TRAINING = re.compile(r"train|^[HL]GG$|^imagesTr$", re.IGNORECASE)
_HELD_BACK = re.compile(r"valid|test", re.IGNORECASE)


@dataclass(frozen=True)
class Case:
    name: str
    images: Mapping[str, Path]  # By channel.
    edition: Edition | None = None
    stack: tuple[str, ...] = ()  # The order of the channels, if they share one 4D file.
    mask: Path | None = None
    scheme: Scheme | None = None
    patient: str | None = None
    may_lack: bool = False  # Whether a sequence may be absent: without a file, or all zeros.

    @property
    def files(self) -> list[Path]:
        return [*dict.fromkeys(self.images.values()), *([self.mask] if self.mask else [])]


@dataclass
class Found:
    """Sorted by name."""

    cases: list[Case] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    unlabelled: list[str] = field(default_factory=list)
    held_out: list[str] = field(default_factory=list)

    def for_training(self) -> "Found":
        """A dataset's test cases stay out of training."""
        names = {case.name for case in self.cases if case.mask and case.mask.parent.name == "labelsTs"}
        return replace(self, cases=[case for case in self.cases if case.name not in names], held_out=sorted(names))


def find_scans(
    sources: Sequence[Source], *, channels: Sequence[str], numbering: Sequence[str] | None, may_lack: bool = False
) -> Found:
    """Cases to segment. `numbering` is the meaning of `_0000` and so on where no `dataset.json` gives it."""
    found, neighbours = Found(), Neighbours(sources) if may_lack else None
    for group, labelling, _ in _pooled(sources, (), ()):
        try:
            images, stack = _images(group, labelling.edition, channels, numbering, neighbours)
            found.cases.append(
                Case(group.name, images, labelling.edition, stack, patient=group.patient, may_lack=may_lack)
            )
        except MMSCAError as error:
            found.problems[group.name] = str(error)
    return found


def find_labelled(sources: Sequence[Source], options: ConversionOptions) -> Found:
    """Cases to train on."""
    found, neighbours = Found(), Neighbours(sources) if options.allow_missing else None
    unknown: list[Case] = []
    for group, labelling, source in _pooled(sources, options.editions, options.label_maps):
        try:
            if not group.masks and group.files and not _needs_mask(group, source):
                found.unlabelled.append(group.name)
                continue
            images, stack = _images(group, labelling.edition, CHANNELS, None, neighbours)
            if not group.masks:
                raise _missing(group, labelling.edition, [MASK])
            scheme = labelling.scheme_of(mask := group.only(group.mask_role))
            patient = group.patient or described_patient(mask.parent, group.name)
            known = scheme and scheme.is_only_brats and not scheme.ignored
            case = Case(group.name, images, labelling.edition, stack, mask, scheme, patient, options.allow_missing)
            (found.cases if known else unknown).append(case)
        except MMSCAError as error:
            found.problems[group.name] = str(error)
    if unknown:
        raise MMSCAError(
            f"Cannot tell what the labels of {unknown[0].name} in {unknown[0].mask} mean ({len(unknown)} such cases): "
            "it is not named as in an edition that we know, and no dataset.json declares just BraTS's tissues. "
            "Give --edition, or a --label-map such as 1=necrosis,2=oedema,3=enhancing."
        )
    return found


def case_of_files(images: Mapping[str, Path], name: str | None = None) -> Case:
    """Named after the first file, unless a `name` is given."""
    paths = {channel: path.absolute() for channel, path in images.items()}
    names = {channel: classify(path, path.parent) for channel, path in paths.items()}
    for channel, named in names.items():
        if named and named.role in (*CHANNELS, MASK) and named.role != channel:
            log.warning("%s is given as %s, but is named like %s.", named.path, channel, named.role)
    named, path = next(zip(names.values(), paths.values(), strict=True))
    if name is not None and not is_case_name(name):
        raise MMSCAError(f"A case needs a name that a file can have, not {name!r}.")
    own = official_name(named.case if named else nifti_stem(path.name) or path.stem)
    return Case(name or own, images, edition_of(name or own) or edition_of(own))


def _pooled(
    sources: Sequence[Source], editions: Sequence[str], label_maps: Sequence[str]
) -> list[tuple[Group, Labelling, Source]]:
    first: dict[str, tuple[Labelling, Source]] = {}
    ranks: dict[str, tuple[bool, bool]] = {}
    overridden: dict[tuple[str | None, str | None], list[Group]] = defaultdict(list)
    choices = _per_source(editions, sources, "--edition"), _per_source(label_maps, sources, "--label-map")
    for source, edition, label_map in zip(sources, *choices, strict=True):
        if not any(group.has_images for group in source.groups):
            raise MMSCAError(
                f"{source.given} holds no BraTS case: no file in it is named like BraTS2021_00000_t1.nii.gz, "
                "BraTS-GLI-00000-000-t1n.nii.gz, CASE/t1.nii.gz, t1/CASE.nii.gz or CASE_0000.nii.gz."
            )
        labellings = label_groups(source.groups, edition=edition, label_map=label_map)
        for group, labelling in zip(source.groups, labellings, strict=True):
            rank = (MASK in group.files, bool(group.masks))  # As `Group.masks` chooses among the sources' masks.
            if rank > ranks.setdefault(key := group.name.casefold(), rank) or key not in first:
                first[key], ranks[key] = (labelling, source), rank
            if edition or label_map:
                overridden[edition, label_map].append(group)
    for (edition, label_map), covered in overridden.items():
        require_one_kind(covered, edition=edition, label_map=label_map)
    groups = merge(group for source in sources for group in source.groups)
    return [(group, *first[key]) for key, group in sorted(groups.items(), key=lambda item: item[1].name)]


def _per_source(values: Sequence[str], sources: Sequence[Source], flag: str) -> list[str | None]:
    if len(values) not in (0, 1, len(sources)):
        raise MMSCAError(
            f"Give {flag} once, or once for each of the {len(sources)} sources, with auto where not needed."
        )
    each = list(values) if len(values) > 1 else [values[0] if values else "auto"] * len(sources)
    return [None if value.lower() == "auto" else value for value in each]


def _images(
    group: Group,
    edition: Edition | None,
    channels: Sequence[str],
    numbering: Sequence[str] | None,
    neighbours: Neighbours | None,
) -> tuple[dict[str, Path], tuple[str, ...]]:
    """With `neighbours`, a sequence may be absent unless one of them could be it."""
    if not group.files:
        raise MMSCAError(f"{group.name} has no scan or mask that is named like one in {group.folder}.")
    digits = sorted(role for role in group.files if role.isdecimal())
    if STACK in group.files:
        order = described_channels(group.files[STACK][0].parent) or DECATHLON_CHANNELS
        roles = dict.fromkeys(order, STACK)
    elif digits and not group.files.keys() >= set(channels):
        described = described_channels(group.files[digits[0]][0].parent) or numbering
        if described is None:
            raise MMSCAError(f"No dataset.json says which sequence {group.files[digits[0]][0]} is.")
        roles = {channel: str(index) for index, channel in enumerate(described)}
    else:
        roles = {}
    wanted = {channel: roles.get(channel, channel) for channel in channels}
    if missing := [role for role in wanted.values() if role not in group.files]:
        if neighbours is None or len(missing) == len(wanted):
            raise _missing(group, edition, missing)
        if doubt := neighbours.that_may_be(group, missing):
            raise MMSCAError(
                f"{_missing(group, edition, missing)} If {doubt.name} is that, rename it, or else move it."
            )
    images = {channel: group.only(role) for channel, role in wanted.items() if role not in missing}
    return images, tuple(roles) if STACK in group.files else ()


def _missing(group: Group, edition: Edition | None, roles: Sequence[str]) -> MMSCAError:
    names = {digit: f"{group.name}_000{digit}.nii.gz" for digit in roles if digit.isdecimal()}
    if edition and edition.suffixes:
        suffixes = zip((*CHANNELS, MASK), (*edition.suffixes, MASK_SUFFIX), strict=True)
        names |= {role: edition.file_name(group.name, suffix) for role, suffix in suffixes}
    files = ", ".join(names.get(role, f"its {role} file") for role in roles)
    return MMSCAError(f"{group.name} is missing {files} in {group.folder}.")


def _needs_mask(group: Group, source: Source) -> bool:
    """Whether the nearest name that tells, of the case and the folders from there up, is that of a training set."""
    folders = [folder.name for folder in (group.folder, *group.folder.parents) if folder.is_relative_to(source.path)]
    for name in (group.name, *folders):
        if (training := _TRAINING.search(name)) or _HELD_BACK.search(name) or name == "imagesTs":
            return bool(training) and not _HELD_BACK.search(name)
    return False
