"""What became of each run, in a file beside its log."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from nnunet_mmmsca.files import read_json, write_json
from nnunet_mmmsca.study.workspace import Workspace

Phase = Literal["waiting", "running", "stopped", "failed", "finished", "unknown"]
_ENDING = ".state.json"


@dataclass(frozen=True)
class State:
    phase: Phase
    epochs: int = 0
    job: str = ""  # Its ID, if it went to Slurm.
    cause: str = ""
    validates: bool | None = None  # Whether it is finished only once validated. Format 1 does not say.

    @property
    def is_open(self) -> bool:
        """A kill leaves it so."""
        return self.phase in ("waiting", "running")


def write_state(workspace: Workspace, name: str, state: State) -> None:
    write_json(workspace.logs / (name + _ENDING), asdict(state), shared=True)


def read_states(workspace: Workspace) -> dict[str, State]:
    files = sorted(workspace.logs.glob(f"*{_ENDING}"))
    return {file.name.removesuffix(_ENDING): State(**read_json(file)) for file in files}


def log_of(workspace: Workspace, name: str, state: State) -> Path:
    """Only Slurm's own says why a job ended without a word from us."""
    return workspace.job_log(state.job) if state.job and state.phase == "stopped" else workspace.log(name)


def close_states(workspace: Workspace) -> None:
    """For a study that has claimed the folder, and so knows that nothing else runs."""
    for name, state in read_states(workspace).items():
        if state.is_open:
            write_state(workspace, name, replace(state, phase="stopped"))
