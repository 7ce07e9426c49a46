"""Finding the cases in the sources, with one file for each sequence and for the mask."""

from __future__ import annotations

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from nnunet_mmmsca.brats.dataset_json import described_channels, described_patient
from nnunet_mmmsca.brats.editions import (
    CHANNELS,
    DECATHLON,
    DECATHLON_CHANNELS,
    Edition,
    edition_of,
    editions_of,
    official_name,
)
from nnunet_mmmsca.brats.labels import LabelConflictError, LabelResolver
from nnunet_mmmsca.brats.layouts import CaseFiles, format_advice, merge_cases, unused_scans
from nnunet_mmmsca.brats.mask_header import read_mask_header
from nnunet_mmmsca.brats.names import MASK, STACK, as_bids, classify_file, image_stem, is_case_name, patient_named
from nnunet_mmmsca.brats.options import ConversionOptions
from nnunet_mmmsca.brats.schemes import LabelScheme, parse_label_map
from nnunet_mmmsca.brats.sources import Source
from nnunet_mmmsca.errors import MMSCAError, format_names
from nnunet_mmmsca.utils.cache import file_digest

log = logging.getLogger(__name__)

_TRAINING = re.compile(r"train|^[HL]GG$|^imagesTr$", re.IGNORECASE)
_HELD_OUT = re.compile(r"valid|test", re.IGNORECASE)


_NOT_A_SEQUENCE = re.compile(r"seg|mask|label|pred|dwi|adc|swi|dti", re.IGNORECASE)


class MissingFileError(MMSCAError):
    """A case lacks a sequence or its mask."""


@dataclass(frozen=True)
class Case:
    name: str
    images: Mapping[str, Path]  # By channel.
    editions: tuple[Edition, ...] = ()  # Those that it can belong to, oldest first.
    stack: tuple[str, ...] = ()  # The order of the channels, if they share one 4D file.
    mask: Path | None = None
    scheme: LabelScheme | None = None
    patient: str | None = None
    allow_missing: bool = False  # Whether a sequence may be absent: without a file, or all zeros.
    patient_above: str | None = None  # The patient in the rows above, if a table's blank cells may mean that.
    source: int = 0  # Which of the pooled sources it comes from.
    fold: int | None = None  # As a datalist gives it.
    held_out: bool = False  # Whether its source keeps it for testing.
    as_is: bool = False  # Whether it is no BraTS scan, so that BraTS's checks and corrections do not apply.

    @property
    def edition(self) -> Edition | None:
        return self.editions[0] if self.editions else None

    @property
    def channels(self) -> tuple[str, ...]:
        """The channels that a dataset of such cases has."""
        return self.edition.channels if self.edition else CHANNELS

    @property
    def files(self) -> list[Path]:
        return [*dict.fromkeys(self.images.values()), *([self.mask] if self.mask else [])]

    def digest(self) -> str:
        return file_digest(*self.files)


@dataclass
class FoundCases:
    """The usable cases in the sources, sorted by name, and the names of those that cannot be used."""

    cases: list[Case] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    unlabelled: list[str] = field(default_factory=list)
    held_out: list[str] = field(default_factory=list)
    incomplete: list[str] = field(default_factory=list)  # Those whose problem is a missing file.
    passed_over: list[Path] = field(default_factory=list)  # The volumes that are part of no case.

    def add_problem(self, name: str, error: MMSCAError) -> None:
        self.problems[name] = str(error)
        if isinstance(error, MissingFileError):
            self.incomplete.append(name)

    def for_training(self) -> FoundCases:
        """Return a copy without a dataset's test cases, which must stay out of training."""
        names = {case.name for case in self.cases if case.held_out}
        return replace(self, cases=[case for case in self.cases if case.name not in names], held_out=sorted(names))

    def why_no_mask(self) -> str:
        """Return a message for sources in which no case has a mask."""
        names = format_names({path.name for path in self.passed_over}, limit=6)
        others = f" These files were passed over: {names}." if names else ""
        return (
            f"The sources hold no case with a mask, and training needs them.{others} A mask is named like "
            "CASE_seg.nii.gz. For other names, give a CSV with the columns case,t1,t1ce,t2,flair,seg as the source."
        )


def find_scans(
    sources: Sequence[Source], *, channels: Sequence[str], numbering: Sequence[str] | None, allow_missing: bool = False
) -> FoundCases:
    """Find the cases to segment. `numbering` is the meaning of `_0000` and so on where no `dataset.json` gives it."""
    found, nearby = FoundCases(), NearbyVolumes(sources) if allow_missing else None
    for group, labels in _pooled(sources, (), ()):
        try:
            found.cases.append(_case(group, labels, channels, numbering, nearby))
        except MMSCAError as error:
            found.add_problem(group.name, error)
    return found


def find_labelled(sources: Sequence[Source], options: ConversionOptions, *, converted: bool = False) -> FoundCases:
    """Find the cases to train on. Unknown or conflicting labels are fatal: skipping such cases would fix nothing.

    The labels of sources that a stored dataset was `converted` from are not questioned again.
    """
    found, nearby = FoundCases(), NearbyVolumes(sources) if options.allow_missing else None
    unknown: list[Case] = []
    used = {path for source in sources for path in source.inputs}
    found.passed_over = [path for s in sources for path in s.files if path not in used and image_stem(path.name)]
    for group, labels in _pooled(sources, options.editions, options.label_maps):
        edition = next(iter(labels.resolver.editions(group)), None)
        try:
            if not group.masks and group.files and not _needs_mask(group, labels.source):
                found.unlabelled.append(group.name)
                continue
            case = _case(group, labels, edition.channels if edition else CHANNELS, None, nearby)
            if not group.masks:
                raise _missing_error(group, edition, [MASK])
            mask, scheme = group.single_file(group.mask_role), labels.scheme(group, converted=converted)
            patient = group.patient or described_patient(mask.parent, group.name)
            held_out, as_is = group.held_out or mask.parent.name == "labelsTs", bool(edition and edition.own_regions)
            case = replace(case, mask=mask, scheme=scheme, patient=patient, held_out=held_out, as_is=as_is)
            is_known = scheme and (scheme.regions == edition.regions if edition and as_is else scheme.is_only_brats)
            (found.cases if scheme and is_known and not scheme.ignored else unknown).append(case)
        except LabelConflictError:
            raise
        except MMSCAError as error:
            found.add_problem(group.name, error)
    if unknown:
        raise MMSCAError(
            f"Cannot tell what the labels of {unknown[0].name} in {unknown[0].mask} mean ({len(unknown)} such cases): "
            "it is not named as in a download that we know, and no dataset.json declares just BraTS's tissues. "
            "Give --edition, or a --label-map such as 1=necrosis,2=oedema,3=enhancing."
        )
    return found


def case_of_files(images: Mapping[str, Path], name: str | None = None) -> Case:
    """Make a case from one file per channel. It is named after the first file, unless a `name` is given."""
    paths = {channel: path.absolute() for channel, path in images.items()}
    names = {
        channel: (classified := classify_file(path, path.parent)) and as_bids(classified)
        for channel, path in paths.items()
    }
    for channel, named in names.items():
        if named and named.role in (*CHANNELS, MASK) and named.role != channel:
            log.warning("%s is given as %s, but is named like %s.", named.path, channel, named.role)
    named, path = next(zip(names.values(), paths.values(), strict=True))
    if name is not None and not is_case_name(name):
        raise MMSCAError(f"A case needs a name that a file can have, not {name!r}.")
    from_file = official_name(named.case if named else image_stem(path.name) or path.stem)
    return Case(name or from_file, images, editions_of(name or from_file) or editions_of(from_file))


@dataclass(frozen=True)
class _SourceLabels:
    source: Source
    resolver: LabelResolver
    number: int

    def scheme(self, group: CaseFiles, *, converted: bool) -> LabelScheme | None:
        if not converted:
            return self.resolver.scheme(group)
        with suppress(LabelConflictError):
            if scheme := self.resolver.scheme(group):
                return scheme
        editions = self.resolver.editions(group)  # A format 1 dataset followed the flag, or else the case's name.
        return self.resolver.given(group) or (LabelScheme.of_edition(editions[0]) if editions else None)


def _case(
    group: CaseFiles,
    labels: _SourceLabels,
    channels: Sequence[str],
    numbering: Sequence[str] | None,
    nearby: NearbyVolumes | None,
) -> Case:
    """Return a case without its mask."""
    editions = labels.resolver.editions(group)
    images, stack = _images(group, editions[0] if editions else None, channels, numbering, nearby)
    return Case(
        group.name,
        images,
        editions,
        stack,
        patient=group.patient,
        allow_missing=nearby is not None,
        patient_above=group.patient_above,
        source=labels.number,
        fold=group.fold,
    )


def _pooled(
    sources: Sequence[Source], editions: Sequence[str], label_maps: Sequence[str]
) -> list[tuple[CaseFiles, _SourceLabels]]:
    """Return each case once, with the labels of the source that its mask comes from."""
    labels_of: dict[str, _SourceLabels] = {}
    ranks: dict[str, tuple[bool, bool]] = {}
    sources = [source for source in sources if not source.is_mapping] or sources
    choices = _per_source(editions, sources, "--edition"), _per_source(label_maps, sources, "--label-map")
    for number, (source, edition, label_map) in enumerate(zip(sources, *choices, strict=True)):
        _require_cases(source)
        given = parse_label_map(label_map) if label_map else None
        flag = "--label-map" if label_map else "--edition" if edition else "--edition or --label-map"
        labels = _SourceLabels(source, LabelResolver(source.groups, given=given, edition=edition, flag=flag), number)
        for group in source.groups:
            rank = (MASK in group.files, bool(group.masks))  # As `CaseFiles.masks` chooses among the sources' masks.
            if rank > ranks.setdefault(key := group.name.casefold(), rank) or key not in labels_of:
                labels_of[key], ranks[key] = labels, rank
    groups = merge_cases(group for source in sources for group in source.groups)
    return [(group, labels_of[key]) for key, group in sorted(groups.items(), key=lambda item: item[1].name)]


def _require_cases(source: Source) -> None:
    others = [str(path.relative_to(source.path.parent)) for path in unused_scans(source.files, source.groups)]
    advice = f"{format_advice(source.files)} A CSV of paths can name any files."
    if not any(group.has_images or group.problem for group in source.groups):
        raise MMSCAError(
            f"{source.given} holds no BraTS case: no file in it is named like BraTS2021_00000_t1.nii.gz, "
            "BraTS-GLI-00000-000-t1n.nii.gz, CASE/t1.nii.gz, t1/CASE.nii.gz or CASE_0000.nii.gz."
            + (f" It has {format_names(others, limit=5)}.{advice}" if others else "")
        )
    if others:
        log.warning("Ignoring scans that are not named as part of a case: %s.%s", format_names(others), advice)


def _per_source(values: Sequence[str], sources: Sequence[Source], flag: str) -> list[str | None]:
    if len(values) not in (0, 1, len(sources)):
        raise MMSCAError(
            f"Give {flag} once, or once for each of the {len(sources)} sources, with auto where not needed."
        )
    per_source = list(values) if len(values) > 1 else [values[0] if values else "auto"] * len(sources)
    return [None if value.lower() == "auto" else value for value in per_source]


def _images(
    group: CaseFiles,
    edition: Edition | None,
    channels: Sequence[str],
    numbering: Sequence[str] | None,
    nearby: NearbyVolumes | None,
) -> tuple[dict[str, Path], tuple[str, ...]]:
    """Return each channel's file and any 4D order. With `nearby`, a sequence may be absent if no file could be it."""
    if not group.files:
        raise MMSCAError(group.problem or f"{group.name} has no scan or mask in {group.folder}.")
    digits = sorted(role for role in group.files if role.isdecimal())
    if STACK in group.files:
        order = _described_channels(group, group.files[STACK][0], channels) or DECATHLON_CHANNELS
        roles = dict.fromkeys(order, STACK)
    elif digits and not group.files.keys() >= set(channels):
        order = _numbered_channels(group, group.files[digits[0]][0], channels, numbering)
        roles = {channel: str(index) for index, channel in enumerate(order)}
    else:
        roles = {}
    wanted = {channel: roles.get(channel, channel) for channel in channels}
    if missing := [role for role in wanted.values() if role not in group.files]:
        if nearby is None or len(missing) == len(wanted):
            raise _missing_error(group, edition, missing)
        if candidate := nearby.candidate_for(group, missing):
            raise MMSCAError(
                f"{_missing_error(group, edition, missing)} If {candidate.name} is that, rename it, or else move it."
            )
        if other := nearby.completed_by(group):
            raise MMSCAError(f"{group.name} may be a sequence of {other.name}, in {group.folder}. Rename or move it.")
    images = {channel: group.single_file(role) for channel, role in wanted.items() if role not in missing}
    return images, tuple(roles) if STACK in group.files else ()


def _described_channels(group: CaseFiles, file: Path, channels: Sequence[str]) -> tuple[str, ...] | None:
    """Return the channel order in a `dataset.json`. A model with unknown channel names gets None: the file order."""
    described = described_channels(file.parent, group.name)
    if described is None or not set(described).isdisjoint(channels):
        return described
    if set(channels) & set(CHANNELS) and any(re.search("t1|t2|flair", name, re.IGNORECASE) for name in described):
        raise MMSCAError(
            f"The dataset.json of {file} calls its channels {', '.join(described)}. Call them {', '.join(CHANNELS)}, "
            "in the order of the files."
        )
    return None


def _numbered_channels(
    group: CaseFiles, file: Path, channels: Sequence[str], numbering: Sequence[str] | None
) -> tuple[str, ...]:
    """Return the channels that `_0000` and so on stand for. Tools split Decathlon cases with FLAIR or T1 first."""
    if described := _described_channels(group, file, channels):
        return described
    remedy = "Put a dataset.json with their channel_names beside the files, or name them CASE_t1.nii.gz and so on."
    if numbering is None:
        raise MMSCAError(f"No dataset.json says which sequence {file} is. {remedy}")
    if (
        edition_of(group.name) is DECATHLON
        and set(numbering) <= set(CHANNELS)
        and tuple(numbering) != DECATHLON_CHANNELS
    ):
        raise MMSCAError(
            f"{group.name} is the Decathlon's, whose order is {', '.join(DECATHLON_CHANNELS)}, but the model's is "
            f"{', '.join(numbering)}, so {file} could be either. {remedy}"
        )
    return tuple(numbering)


def _missing_error(group: CaseFiles, edition: Edition | None, roles: Sequence[str]) -> MMSCAError:
    names = {digit: f"{group.name}_000{digit}.nii.gz" for digit in roles if digit.isdecimal()}
    if edition and edition.suffixes and not edition.paths:
        suffixes = zip((*edition.channels, MASK), (*edition.suffixes, edition.masks[0]), strict=True)
        names |= {role: edition.file_name(group.name, suffix) for role, suffix in suffixes}
    files = ", ".join(names.get(role, f"its {role} file") for role in roles)
    return MissingFileError(f"{group.name} is missing {files} in {group.folder}.")


def _needs_mask(group: CaseFiles, source: Source) -> bool:
    """Return whether the case is in a training set, by the nearest name that says: its own, then its folders'."""
    folders = [folder.name for folder in (group.folder, *group.folder.parents) if folder.is_relative_to(source.path)]
    for name in (group.name, *folders):
        if (training := _TRAINING.search(name)) or _HELD_OUT.search(name) or name == "imagesTs":
            return bool(training) and not _HELD_OUT.search(name)
    return False


class NearbyVolumes:
    """The volumes beside each case, to tell an absent sequence from a misnamed one."""

    def __init__(self, sources: Sequence[Source]) -> None:
        groups = [group for source in sources for group in source.groups]
        self._roles = {path: role for group in groups for role, paths in group.files.items() for path in paths}
        self._partial = {path: g for g in groups if not g.is_complete for paths in g.files.values() for path in paths}
        self._by_name = {group.name.casefold(): group for group in groups}
        uses = Counter((path.parent, role) for path, role in self._roles.items())
        shared = {folder for (folder, _), count in uses.items() if count > 1}
        self._by_start: dict[tuple[Path, str], list[Path]] = defaultdict(list)
        for path in (file for source in sources for file in source.files):
            stem = image_stem(path.name) or ""
            ends = [match.start() for match in re.finditer(r"[-_. ]", stem)]
            if path.parent not in shared:
                ends.append(0)
            for end in ends if stem else ():
                self._by_start[path.parent, stem[:end].casefold()].append(path)

    def candidate_for(self, group: CaseFiles, missing: Collection[str]) -> Path | None:
        """Return a volume that may be a `missing` sequence. In a shared folder, its name must start with the case's."""
        for start in ("", group.name.casefold()):
            for path in self._by_start.get((group.folder, start), ()):
                role, rest = self._roles.get(path), path.name.casefold().removeprefix(group.name.casefold())
                if start and (other := self._partial.get(path)) and _could_complete(other, group):
                    return path
                if (role in missing and role in CHANNELS) or not (
                    role or _NOT_A_SEQUENCE.search(rest) or read_mask_header(path)
                ):
                    return path
        return None

    def completed_by(self, group: CaseFiles) -> CaseFiles | None:
        """Return the case that `group` (`CASE_post_t1.nii.gz`, say) may be a sequence of."""
        starts = (group.name[: match.start()].casefold() for match in re.finditer(r"[-_. ]", group.name))
        others = (self._by_name[start] for start in starts if start in self._by_name)
        return next((other for other in others if other.folder == group.folder and _could_complete(group, other)), None)


def _could_complete(part: CaseFiles, case: CaseFiles) -> bool:
    """Return whether `part` is named after `case`, not as a visit, and has no more sequences than `case` lacks."""
    in_part, in_case = (len(group.files.keys() & set(CHANNELS)) for group in (part, case))
    is_visit = patient_named(part.name) is not None and not edition_of(part.name)
    return (
        part.name != case.name and not is_visit and in_part > 0 and in_case > 0 and in_part + in_case <= len(CHANNELS)
    )
