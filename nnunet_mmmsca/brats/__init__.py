"""BraTS data: finding, reading and checking cases, their labels and patients, and conversion to an nnU-Net dataset."""
