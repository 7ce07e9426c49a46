"""nnU-Net's files: results folders, checkpoints, plans, and the settings that we store in the plans."""
