"""The folders of a study."""

import os
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.nnunet.folders import NNUNET_FOLDERS
from nnunet_mmmsca.utils.files import remove_abandoned_scratch

DATASET_ID = 1
DATASET = f"Dataset{DATASET_ID:03d}_BraTS"
_LOCK = "study.lock"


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

    def preprocessing_record(self, data_identifier: str) -> Path:
        """It is written once that data is whole."""
        return self.preprocessed / f"{data_identifier}.preprocessed"

    def log(self, run: str) -> Path:
        return self.logs / f"{run}.log"

    def job_log(self, job: str) -> Path:
        return self.logs / "slurm" / f"{job}_0_log.out"

    @property
    def is_claimed(self) -> bool:
        try:
            with FileLock(self.logs / _LOCK, timeout=0):
                return False
        except OSError:  # A timeout, or a folder that we may only read. Its states are then taken at their word.
            return True

    @contextmanager
    def claimed(self, *, patience: float = 1) -> Iterator[None]:
        """Keep other studies out, and point nnU-Net at these folders, until the block ends."""
        self.logs.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.logs / _LOCK).acquire(timeout=patience)  # `is_claimed` holds it for a moment.
        except Timeout:
            raise MMSCAError(f"Another study is running in {self.root}.") from None
        with lock, self.entered():
            yield

    def entered(self) -> AbstractContextManager[None]:
        return environment_variables({name: str(self.root / name) for name in NNUNET_FOLDERS})

    def remove_leftovers(self) -> None:
        """The scratch folders of a study that was killed."""
        for parent in (self.root, *self.root.glob("nnUNet_*"), self.results, self.results / "ensembles"):
            remove_abandoned_scratch(parent)

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """For calling nnU-Net in this process. What it prints goes to a log."""
        with (self.logs / "study.log").open("a", encoding="utf-8") as log, redirect_stdout(log), _plain_sigterm():
            yield


@contextmanager
def environment_variables(values: Mapping[str, str]) -> Iterator[None]:
    """nnU-Net takes its folders only from the environment."""
    previous = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(previous)


@contextmanager
def _plain_sigterm() -> Iterator[None]:
    """nnU-Net forks pools and ends them by SIGTERM. A child that inherits a handler may miss it, and then both hang."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
