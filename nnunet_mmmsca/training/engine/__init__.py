"""The training engine: nnU-Net's recipe, with patches made on the training device and a faster step."""
