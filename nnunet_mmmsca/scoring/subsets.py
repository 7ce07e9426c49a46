"""A fold's Dice with every subset of the sequences, as a file in its folder."""

import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path

from nnunet_mmmsca.brats.editions import CHANNELS
from nnunet_mmmsca.files import read_json, write_json

SUBSETS = {
    " ".join(kept): kept for size in range(1, len(CHANNELS) + 1) for kept in itertools.combinations(CHANNELS, size)
}
_FILE = "subsets.json"

Row = tuple[str, str, str, float]  # The case, its sequences, a region and the Dice.


def write_subsets(fold: Path, rows: Sequence[Row]) -> None:
    write_json(fold / _FILE, {"validation": validation_digest(fold), "rows": rows})


def read_subsets(fold: Path) -> list[Row] | None:
    """None if they were not scored, or if the fold has been trained further since."""
    if not (fold / _FILE).exists() or not (fold / "validation" / "summary.json").exists():
        return None
    content = read_json(fold / _FILE)
    return content["rows"] if content["validation"] == validation_digest(fold) else None


def validation_digest(fold: Path) -> str:
    return hashlib.sha256((fold / "validation" / "summary.json").read_bytes()).hexdigest()
