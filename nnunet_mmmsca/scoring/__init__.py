"""Scoring predicted masks against their references: metrics, cross-validation results and paired statistics."""
