"""MM-MSCA-AF, its pre-training heads and the networks it is compared with. None depends on BraTS or on trainers."""
