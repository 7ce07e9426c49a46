"""Running the real commands, and small plans to run them on."""

import json
import os
import re
import signal
import subprocess
import sysconfig
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch

ROOT = Path(__file__).parents[1]
REAL_DATA = ROOT.parent / "shared" / "data"
SCRIPTS = Path(sysconfig.get_path("scripts"))
FOLDERS = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")
DATASET = "Dataset001_BraTS"
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def environment(root=None, **extra):
    """Without `nnUNet_extTrainer`: each command must find our trainers by itself."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("nnUNet_")}
    if root:
        env |= {name: str(root / name) for name in FOLDERS} | {"nnUNet_def_n_proc": "1", "nnUNet_n_proc_DA": "0"}
    return env | {"OMP_WAIT_POLICY": "PASSIVE", "CUDA_VISIBLE_DEVICES": ""} | extra


def start(command, *arguments, root=None, **extra):
    return subprocess.Popen(
        [SCRIPTS / command, *map(str, arguments)],
        env=environment(root, PYTHONUNBUFFERED="1", **extra),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background shell hands it on ignored.
    )


def run(command, *arguments, root=None, fails=False, **extra):
    process = start(command, *arguments, root=root, **extra)
    output, _ = process.communicate(timeout=800)
    assert bool(process.returncode) == fails, output
    return output


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def rewrite(path, change=lambda array: array, *, affine=None):
    image = nibabel.load(path)
    nibabel.save(nibabel.Nifti1Image(change(voxels(path).copy()), image.affine if affine is None else affine), path)


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def snapshot(folder):
    """Changes when any file below `folder` is written."""
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*") if path.is_file()}


def add_configuration(root, name, **entries):
    path = root / "nnUNet_preprocessed" / DATASET / "nnUNetPlans.json"
    plans = json.loads(path.read_text())
    plans["configurations"][name] = entries
    path.write_text(json.dumps(plans))


def architecture(*, axes=3, widths=(8, 16, 24), residual=False, **options):
    """The `architecture` of a configuration, as nnU-Net's planners write it."""
    stages = len(widths)
    depths = {"n_blocks_per_stage": [1, 3, 4, 6, 6, 6][:stages]} if residual else {"n_conv_per_stage": [2] * stages}
    return {
        "network_class_name": "dynamic_network_architectures.architectures.unet."
        + ("ResidualEncoderUNet" if residual else "PlainConvUNet"),
        "arch_kwargs": {
            "n_stages": stages,
            "features_per_stage": list(widths),
            "conv_op": f"torch.nn.modules.conv.Conv{axes}d",
            "kernel_sizes": [[3] * axes] * stages,
            "strides": [[1] * axes] + [[2] * axes] * (stages - 1),
            **depths,
            "n_conv_per_stage_decoder": [1 if residual else 2] * (stages - 1),
            "conv_bias": True,
            "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{axes}d",
            "norm_op_kwargs": {"eps": 1e-05, "affine": True},
            "dropout_op": None,
            "dropout_op_kwargs": None,
            "nonlin": "torch.nn.LeakyReLU",
            "nonlin_kwargs": {"inplace": True},
        }
        | options,
        "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
    }


def rows_of(report, title):
    section = (report / "report.md").read_text().split(f"## {title}\n")[1].split("\n## ")[0]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in section.splitlines() if "|" in line][2:]


def examples_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


def brief(study):
    """What --epochs 1 then finds in the plans."""
    add_configuration(
        study,
        "3d_fullres_tiny_1epochs",
        inherits_from="3d_fullres_tiny_2epochs",
        num_epochs=1,
        num_iterations_per_epoch=30,
    )
