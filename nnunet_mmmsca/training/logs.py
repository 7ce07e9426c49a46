"""What nnU-Net's training logs say about each epoch. Unlike a checkpoint, a log is safe and quick to read."""

import re
import statistics
from pathlib import Path

MEASURES = {
    "train_loss": "training_loss",
    "val_loss": "validation_loss",
    "Pseudo dice": "dice",
    "Pseudo precision": "precision",
    "Pseudo recall": "recall",
    "Epoch time:": "seconds",
}
_LINE = re.compile(rf"^([\d-]+ [\d:.]+): ({'|'.join(MEASURES)}|Epoch) (.*)$", re.MULTILINE)
_NUMBER = re.compile(r"(?<![\w.])-?\d+\.?\d*(?:e[-+]?\d+)?")  # Not the 32 of "np.float32(0.5)".


def read_epochs(folder: Path) -> dict[int, dict[str, float]]:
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
        elif measure in MEASURES and numbers:
            current[MEASURES[measure]] = statistics.fmean(numbers)
    return {epoch: values for epoch, values in epochs.items() if "seconds" in values}
