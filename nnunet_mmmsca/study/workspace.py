"""The folders of a study."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from nnunet_mmmsca.errors import MMSCAError

DATASET_ID = 1
DATASET = f"Dataset{DATASET_ID:03d}_BraTS"
NNUNET_FOLDERS = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")


@dataclass(frozen=True)
class Workspace:
    root: Path

    @property
    def raw(self) -> Path:
        return self.root / "nnUNet_raw" / DATASET

    @property
    def preprocessed(self) -> Path:
        return self.root / "nnUNet_preprocessed" / DATASET

    @property
    def results(self) -> Path:
        return self.root / "nnUNet_results" / DATASET

    @property
    def test(self) -> Path:
        return self.root / "test_predictions"

    @property
    def report(self) -> Path:
        return self.root / "report"

    @property
    def own_folders(self) -> list[Path]:
        """Those that hold volumes, which a source around them must not take for cases."""
        return [self.test, *(self.root / name for name in NNUNET_FOLDERS)]

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    def model(self, trainer: str, plans: str, configuration: str) -> Path:
        return self.results / f"{trainer}__{plans}__{configuration}"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other studies out, and point nnU-Net at these folders, until the block ends."""
        self.logs.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.logs / "study.lock").acquire(blocking=False)
        except Timeout:
            raise MMSCAError(f"Another study is running in {self.root}.") from None
        previous = {name: os.environ[name] for name in NNUNET_FOLDERS if name in os.environ}
        os.environ.update({name: str(self.root / name) for name in NNUNET_FOLDERS})
        try:
            with lock:
                yield
        finally:
            for name in NNUNET_FOLDERS:
                del os.environ[name]
            os.environ.update(previous)

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """Send what nnU-Net prints in this process to a log."""
        with (self.logs / "study.log").open("a", encoding="utf-8") as log, redirect_stdout(log):
            yield
