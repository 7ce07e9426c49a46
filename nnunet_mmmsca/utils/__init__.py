"""Helpers for files, caching, tables, parallel work, memory and the machine. None depends on BraTS or nnU-Net."""
