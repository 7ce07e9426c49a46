"""Training workflows: a study from BraTS downloads to the report (locally or on Slurm), pre-training and adaptation."""
