"""What nnU-Net's training logs say about each epoch. Unlike a checkpoint, a log is safe to read."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from nnunet_mmmsca.report.models import Model

_MEASURES = {
    "train_loss": "training_loss",
    "val_loss": "validation_loss",
    "Pseudo dice": "dice",
    "Pseudo precision": "precision",
    "Pseudo recall": "recall",
    "Epoch time:": "seconds",
}
_LINE = re.compile(rf"^([\d-]+ [\d:.]+): ({'|'.join(_MEASURES)}|Epoch) (.*)$", re.MULTILINE)
_NUMBER = re.compile(r"(?<![\w.])-?\d+\.?\d*(?:e[-+]?\d+)?")  # Not the 32 of "np.float32(0.5)".


def read_history(model: Model, folds: Sequence[int]) -> pd.DataFrame:
    """One row per fold and epoch, with the `hours` trained so far. A measure that was not logged is NaN."""
    rows = [
        {"fold": fold, "epoch": epoch + 1, **values}
        for fold in folds
        for epoch, values in _read_fold(model.folder / f"fold_{fold}").items()
    ]
    history = pd.DataFrame(rows, columns=["fold", "epoch", *_MEASURES.values()], dtype=float)
    return history.assign(hours=history.groupby("fold")["seconds"].cumsum() / 3600)


def _read_fold(folder: Path) -> dict[int, dict[str, float]]:
    """A restart or a resume replaces the epochs from the one at which it begins."""
    logs = [_LINE.findall(log.read_text("utf-8", errors="replace")) for log in folder.glob("training_log_*.txt")]
    epochs: dict[int, dict[str, float]] = {}
    current: dict[str, float] = {}
    for _, measure, text in (line for log in sorted(logs) for line in log):
        numbers = list(map(float, _NUMBER.findall(text)))
        if measure == "Epoch" and text.strip().isdecimal():
            while epochs and next(reversed(epochs)) >= int(text):
                epochs.popitem()
            epochs[int(text)] = current = {}
        elif measure in _MEASURES and numbers:
            current[_MEASURES[measure]] = float(np.mean(numbers))
    return {epoch: values for epoch, values in epochs.items() if "seconds" in values}
