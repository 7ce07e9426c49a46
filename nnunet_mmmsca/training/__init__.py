"""Trainers for `nnUNetv2_train -tr`, their training engine, pre-training, and the choice of device."""
