"""MM-MSCA-AF for nnU-Net v2. Every Python start-up imports this module, so it imports nothing."""
