"""Telling a sequence that is absent from one whose file has a name that we do not know."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from nnunet_mmmsca.brats.editions import CHANNELS
from nnunet_mmmsca.brats.layouts import Group
from nnunet_mmmsca.brats.marks import read_mark
from nnunet_mmmsca.brats.names import nifti_stem
from nnunet_mmmsca.brats.sources import Source

_NO_SEQUENCE = re.compile(r"seg|mask|label|pred|dwi|adc|swi|dti", re.IGNORECASE)


class Neighbours:
    """The volumes that lie beside each case."""

    def __init__(self, sources: Sequence[Source]) -> None:
        groups = [group for source in sources for group in source.groups]
        self._roles = {path: role for group in groups for role, paths in group.files.items() for path in paths}
        uses = Counter((path.parent, role) for path, role in self._roles.items())
        shared = {folder for (folder, _), count in uses.items() if count > 1}
        self._by_start: dict[tuple[Path, str], list[Path]] = defaultdict(list)
        for path in (file for source in sources for file in source.files):
            stem = nifti_stem(path.name) or ""
            ends = [match.start() for match in re.finditer(r"[-_. ]", stem)] if path.parent in shared else [0]
            for end in ends if stem else ():
                self._by_start[path.parent, stem[:end].casefold()].append(path)

    def that_may_be(self, group: Group, missing: Collection[str]) -> Path | None:
        """In a folder of one case, any volume. In a folder of several, one whose name starts with the case's."""
        for start in ("", group.name.casefold()):
            for path in self._by_start.get((group.folder, start), ()):
                role, rest = self._roles.get(path), path.name.casefold().removeprefix(group.name.casefold())
                if (role in missing and role in CHANNELS) or not (role or _NO_SEQUENCE.search(rest) or read_mark(path)):
                    return path
        return None
