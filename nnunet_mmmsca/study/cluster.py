"""The options for sbatch, and recording and querying a study's Slurm jobs."""

import getpass
import re
import shutil
import subprocess
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.study.workspace import Workspace
from nnunet_mmmsca.utils.files import read_json_if_complete, write_json

SHORTEST_MINUTES = 5  # A job is told to save 90 s before its time is up, or up to a minute sooner.

PREPROCESSING_JOB, REPORT_JOB = "preprocessing", "report"  # Any other job is named after its run.
_JOBS_FILE = "slurm.json"
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_RESERVED = ("time", "signal", "dependency", "output", "error", "array", "nodes", "ntasks", "job-name", "no-requeue")


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Slurm settings. `time` is a job's limit, as for sbatch; `sbatch` has more options (`mem=48G`, `exclusive`)."""

    partition: str | None = None
    time: str = "24:00:00"
    account: str | None = None
    sbatch: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.minutes < SHORTEST_MINUTES:
            raise MMSCAError(f"--time must be at least {SHORTEST_MINUTES} minutes, such as 12:00:00, not {self.time}.")
        for option in (*self.sbatch, f"partition={self.partition}", f"account={self.account}"):
            if not re.fullmatch(r"[a-z][a-z-]*(=[^\x00-\x1f]+)?", option):
                raise MMSCAError(f"An option for sbatch is written like mem=48G, not {option!r}.")
            if option.partition("=")[0] in _RESERVED:
                raise MMSCAError(f"The study sets sbatch's {option.partition('=')[0]} itself.")

    @property
    def minutes(self) -> int:
        if not (match := _TIME.fullmatch(self.time)):
            raise MMSCAError(f"--time is written as for sbatch, such as 12:00:00 or 2-00:00:00, not {self.time!r}.")
        days, first, second, _ = (int(part or 0) for part in match.groups())
        return 24 * 60 * days + 60 * first + second if match[1] or match[4] else first

    def options(self, device: str) -> dict[str, str | bool]:
        """Return the options for sbatch. A default is dropped if the user requests that resource in any other way."""
        given: dict[str, str | bool] = {
            key: value or True for key, _, value in (option.partition("=") for option in self.sbatch)
        }
        named = {"partition": self.partition, "account": self.account}
        options: dict[str, str | bool] = {"requeue": True} | {key: value for key, value in named.items() if value}
        if not any(key.startswith("cpus-per-") for key in given):
            options["cpus-per-task"] = "12"
        if not any(key.startswith("mem-per-") for key in given):
            options["mem"] = "48G"
        if (
            device == "cuda"
            and not any(key.startswith("gpus") for key in given)
            and "gpu" not in str(given.get("gres"))
        ):
            given["gres"] = "gpu:1" + (f",{given['gres']}" if "gres" in given else "")
        return options | given


def record_jobs(workspace: Workspace, jobs: dict[str, str]) -> None:
    """Record the submitted jobs. `jobs` maps each job ID to the name of its run or step."""
    write_json(workspace.logs / _JOBS_FILE, {"user": getpass.getuser(), "name": job_name(workspace), "jobs": jobs})


def forget_jobs(workspace: Workspace) -> None:
    (workspace.logs / _JOBS_FILE).unlink(missing_ok=True)


def recorded_jobs(workspace: Workspace) -> dict[str, str]:
    return (read_json_if_complete(workspace.logs / _JOBS_FILE) or {}).get("jobs", {})


def job_name(workspace: Workspace) -> str:
    """Return a job name that differs between folders of one name, so that `scancel --name` ends only this study."""
    name = re.sub(r"[^\w.-]", "_", workspace.root.name, flags=re.ASCII)
    return f"mmsca-{name}-{zlib.crc32(bytes(workspace.root)):08x}"


def live_jobs(workspace: Workspace) -> dict[str, str]:
    """Return the state of each of the study's jobs that Slurm still lists, or none on a machine without Slurm."""
    record = read_json_if_complete(workspace.logs / _JOBS_FILE)
    if not record or not shutil.which("squeue"):
        return {}
    command = [
        "squeue",
        "--noheader",
        "--all",
        f"--user={record['user']}",
        f"--name={record['name']}",
        "--format=%i %T",
    ]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode:
        raise MMSCAError(f"Cannot tell whether the study's jobs still run: {answer.stderr.strip()}")
    return {job: state for job, state in map(str.split, answer.stdout.splitlines()) if job in record["jobs"]}
