"""The network. It knows nothing of BraTS or of trainers."""
