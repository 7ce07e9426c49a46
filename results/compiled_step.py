"""Counts what a compiled training step would do on an A100, at 2 × 4 × 128³. Nothing runs on a GPU.

Usage: python results/compiled_step.py SIMULATOR_FOLDER TRAINER

The simulator's `fakegpu` has Inductor write its code, and its `replay.py` counts launches, traffic and memory in that.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from torch._subclasses import FakeTensorMode

from nnunet_mmmsca.training.devices import in_fastest_layout
from nnunet_mmmsca.training.engine.layers import use_faster_layers
from nnunet_mmmsca.training.engine.trainer import EngineTrainer
from nnunet_mmmsca.training.lookup import find_trainer


def main(simulator, name):
    simulator = Path(simulator).absolute()
    sys.path += [str(simulator), str(Path(__file__).absolute().parents[1] / "tests")]
    import fakegpu

    from helpers import architecture

    plans = {"architecture": architecture(widths=(32, 64, 128, 256, 320, 320)), "patch_size": [128] * 3}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        fakegpu.install()
        with FakeTensorMode():
            trainer = find_trainer(name)
            network = trainer.build_network_architecture(None, ConfigurationManager(plans), 4, 3, True).to("cuda")
            images = torch.empty(2, 4, 128, 128, 128, device="cuda")
            if issubclass(trainer, EngineTrainer):
                use_faster_layers(network, images.device)
                images = in_fastest_layout(images, compiled=True)
            start = time.process_time()
            with torch.autocast("cuda"):
                outputs = torch.compile(network, dynamic=False)(images)
            torch.autograd.backward(outputs, [torch.empty_like(each) for each in outputs])
        print(f"{name}: {time.process_time() - start:.0f} core-seconds of tracing", flush=True)
        subprocess.run(
            [sys.executable, simulator / "replay.py", *sorted(Path().glob("inductor_code/*.py"))], check=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # torch crashes at exit once the simulator has patched it.
