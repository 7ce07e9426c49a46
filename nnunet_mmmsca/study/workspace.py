"""The folders of a study, its lock, and the environment variables that point nnU-Net at them."""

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
    def volume_folders(self) -> list[Path]:
        """The study's folders that hold volumes, which must be ignored if they lie inside a source."""
        return [self.test, *(self.root / name for name in NNUNET_FOLDERS)]

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    def preprocessing_record(self, data_identifier: str) -> Path:
        """Return the path of the file that is written once this preprocessed data is complete."""
        return self.preprocessed / f"{data_identifier}.preprocessed"

    def log(self, run: str) -> Path:
        return self.logs / f"{run}.log"

    def job_log(self, job: str) -> Path:
        return self.logs / "slurm" / f"{job}_0_log.out"

    @property
    def is_locked(self) -> bool:
        try:
            with FileLock(self.logs / _LOCK, timeout=0):
                return False
        except OSError:  # A timeout, or a read-only folder. The recorded states are then trusted.
            return True

    @contextmanager
    def locked(self, *, timeout: float = 1) -> Iterator[None]:
        """Keep other studies out, and point nnU-Net at these folders, until the block ends."""
        self.logs.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.logs / _LOCK).acquire(timeout=timeout)  # `is_locked` holds it for a moment.
        except Timeout:
            raise MMSCAError(f"Another study is running in {self.root}.") from None
        with lock, self.nnunet_environment():
            yield

    def nnunet_environment(self) -> AbstractContextManager[None]:
        return environment_variables({name: str(self.root / name) for name in NNUNET_FOLDERS})

    def remove_leftovers(self) -> None:
        """Remove the scratch folders left by a study that was killed."""
        for parent in (self.root, *self.root.glob("nnUNet_*"), self.results, self.results / "ensembles"):
            remove_abandoned_scratch(parent)

    @contextmanager
    def output_to_log(self) -> Iterator[None]:
        """Prepare for calling nnU-Net in this process: log what it prints, and use the default SIGTERM handler."""
        with (self.logs / "study.log").open("a", encoding="utf-8") as log, redirect_stdout(log), _default_sigterm():
            yield


@contextmanager
def environment_variables(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the block. nnU-Net takes its folders only from the environment."""
    previous = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(previous)


@contextmanager
def _default_sigterm() -> Iterator[None]:
    """Reset SIGTERM for the block: nnU-Net ends forked pools with it, and an inherited handler can miss it and hang."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
