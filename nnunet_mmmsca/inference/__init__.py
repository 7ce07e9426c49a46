"""From a model folder and scans to masks."""
