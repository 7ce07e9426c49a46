"""Scores of cross-validated models, and paired statistics."""
