"""Post-processing of masks: applying its thresholds, and learning them from a cross-validation."""
