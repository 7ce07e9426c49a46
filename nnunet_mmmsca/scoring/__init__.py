"""Scoring mask files: pairing them, knowing their labels, and remembering what has been scored."""
