"""BraTS editions, file names and labels, and their conversion to an nnU-Net dataset."""
