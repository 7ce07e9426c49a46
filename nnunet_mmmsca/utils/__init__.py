"""Files, digests, tables, parallel work and the machine. Nothing here knows BraTS or nnU-Net."""
