"""Telling a sequence that is absent from one whose file has a name that we do not know."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from nnunet_mmmsca.brats.editions import CHANNELS, edition_of
from nnunet_mmmsca.brats.layouts import Group
from nnunet_mmmsca.brats.marks import read_mark
from nnunet_mmmsca.brats.names import image_stem, patient_named
from nnunet_mmmsca.brats.sources import Source

_NO_SEQUENCE = re.compile(r"seg|mask|label|pred|dwi|adc|swi|dti", re.IGNORECASE)


class Neighbours:
    """The volumes that lie beside each case."""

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
            ends = [match.start() for match in re.finditer(r"[-_. ]", stem)] + [0] * (path.parent not in shared)
            for end in ends if stem else ():
                self._by_start[path.parent, stem[:end].casefold()].append(path)

    def that_may_be(self, group: Group, missing: Collection[str]) -> Path | None:
        """In a folder of one case, any volume. In a folder of several, one whose name starts with the case's."""
        for start in ("", group.name.casefold()):
            for path in self._by_start.get((group.folder, start), ()):
                role, rest = self._roles.get(path), path.name.casefold().removeprefix(group.name.casefold())
                if start and (other := self._partial.get(path)) and _could_complete(other, group):
                    return path
                if (role in missing and role in CHANNELS) or not (role or _NO_SEQUENCE.search(rest) or read_mark(path)):
                    return path
        return None

    def completed_by(self, group: Group) -> Group | None:
        """The case that `CASE_post_t1.nii.gz`, say, may be a sequence of."""
        starts = (group.name[: match.start()].casefold() for match in re.finditer(r"[-_. ]", group.name))
        others = (self._by_name[start] for start in starts if start in self._by_name)
        return next((other for other in others if other.folder == group.folder and _could_complete(group, other)), None)


def _could_complete(part: Group, case: Group) -> bool:
    """Whether `part` is named after `case`, not as a visit, and has no more sequences than `case` lacks."""
    own, others = (len(each.files.keys() & set(CHANNELS)) for each in (part, case))
    is_visit = patient_named(part.name) is not None and not edition_of(part.name)
    return part.name != case.name and not is_visit and own > 0 and others > 0 and own + others <= len(CHANNELS)
