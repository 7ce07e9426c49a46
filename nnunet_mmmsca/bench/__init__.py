"""`mmsca bench`: speed and accuracy against nnU-Net and other baselines, measured together on this machine."""
