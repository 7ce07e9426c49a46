"""Inference: loading trained models, segmenting scans with them, and writing the masks."""
