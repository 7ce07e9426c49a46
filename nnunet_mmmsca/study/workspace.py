"""The folders of a study, its lock, and the environment variables that point nnU-Net at them."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from nnunet_mmmsca import discovery
from nnunet_mmmsca.errors import MMSCAError, format_names
from nnunet_mmmsca.nnunet.folders import NNUNET_FOLDERS
from nnunet_mmmsca.utils.files import read_json_if_complete, remove_abandoned_scratch, write_json

DATASET_ID = 1
DATASET = f"Dataset{DATASET_ID:03d}_BraTS"
_LOCK, _IN_PLACE = "study.lock", "nnunet_folders.json"


@dataclass(frozen=True)
class Workspace:
    """A study's folder. It holds nnU-Net's three folders, unless the study is in place, on the user's own."""

    root: Path
    dataset: str = DATASET
    users_folders: tuple[Path, ...] = ()  # In the order of NNUNET_FOLDERS.

    @classmethod
    def open(cls, root: Path) -> Workspace:
        stored = read_json_if_complete(cls(root := root.absolute()).logs / _IN_PLACE)
        return cls(root, stored["dataset"], tuple(map(Path, stored["folders"]))) if stored else cls(root)

    @classmethod
    def of_dataset(cls, root: Path, dataset_id: int) -> Workspace:
        """Return a study in place, on a dataset in the folders that nnU-Net's environment variables name."""
        if unset := [name for name in NNUNET_FOLDERS if not os.environ.get(name)]:
            raise MMSCAError(f"A study with -d works in nnU-Net's own folders. Set {' and '.join(unset)}.")
        folders = tuple(Path(os.environ[name]).absolute() for name in NNUNET_FOLDERS)
        names = {path.name for folder in folders[:2] for path in folder.glob(f"Dataset{dataset_id:03d}_*/")}
        if len(names) != 1:
            found = format_names(names) or "none"
            raise MMSCAError(f"nnUNet_raw and nnUNet_preprocessed must hold one dataset {dataset_id}, not {found}.")
        return cls(root.absolute(), names.pop(), folders)

    def claim(self) -> None:
        """Record where the study's data is, and refuse a folder that holds a study of other data."""
        earlier = self.open(self.root)
        if (earlier.in_place or earlier.raw.exists()) and (earlier.dataset, earlier.in_place) != (
            self.dataset,
            self.in_place,
        ):
            raise MMSCAError(f"{self.root} holds a study of {earlier.raw}. Choose another folder.")
        if self.in_place:
            write_json(self.logs / _IN_PLACE, {"dataset": self.dataset, "folders": list(map(str, self.users_folders))})

    @property
    def in_place(self) -> bool:
        return bool(self.users_folders)

    @property
    def dataset_id(self) -> int:
        return int(self.dataset.removeprefix("Dataset")[:3])

    @property
    def nnunet_folders(self) -> tuple[Path, ...]:
        return self.users_folders or tuple(self.root / name for name in NNUNET_FOLDERS)

    @property
    def raw(self) -> Path:
        return self.nnunet_folders[0] / self.dataset

    @property
    def preprocessed(self) -> Path:
        return self.nnunet_folders[1] / self.dataset

    @property
    def results(self) -> Path:
        return self.nnunet_folders[2] / self.dataset

    @property
    def trainers(self) -> Path:
        """The folder through which nnU-Net finds the trainers that were given as files."""
        return self.root / "trainers"

    def lock(self, name: str) -> Path:
        """Return a lock's path. Studies in place may share their runs and their preprocessed data."""
        return (self.results / ".locks" if self.in_place else self.logs) / f"{name}.lock"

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
        return (self.logs if self.in_place else self.preprocessed) / f"{data_identifier}.preprocessed"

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
        searched = os.pathsep.join(filter(None, [str(self.trainers), os.environ.get(discovery.VARIABLE)]))
        folders = zip(NNUNET_FOLDERS, map(str, self.nnunet_folders), strict=True)
        return environment_variables(dict(folders) | {discovery.VARIABLE: searched})

    def remove_leftovers(self) -> None:
        """Remove the scratch folders left by a study that was killed."""
        for parent in (self.root, *self.nnunet_folders, self.results, self.results / "ensembles"):
            remove_abandoned_scratch(parent)

    @contextmanager
    def output_to_log(self, name: str = "study") -> Iterator[None]:
        """Prepare for calling nnU-Net in this process: log what it prints, and use the default SIGTERM handler."""
        with self.log(name).open("a", encoding="utf-8") as log, redirect_stdout(log), _default_sigterm():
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
