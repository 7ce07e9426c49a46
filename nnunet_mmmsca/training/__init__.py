"""Trainers for `nnUNetv2_train -tr`, and the settings that they read from the plans."""
