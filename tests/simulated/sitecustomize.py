"""Puts every Python process that the GPU tests start on the simulated device. See `make simulated-gpu-test`."""

import sys

if any(word in " ".join(sys.orig_argv) for word in ("-m pytest", "-m nnunet_mmmsca.study")):
    try:
        import monai.networks.nets  # noqa: F401
        import simcuda
        import torch

        import nnunet_mmmsca.training.trainers  # noqa: F401

        simcuda.install()
    except Exception as error:  # Python would go on, and every GPU test would be skipped.
        raise SystemExit(f"The simulated device did not load: {error}") from error
    torch.cuda.mem_get_info = lambda *_: ((limit := simcuda.S.limit or 2**35) - simcuda.S.live, limit)
