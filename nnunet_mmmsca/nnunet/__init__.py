"""What nnU-Net stores: its results folders, its plans, and the settings that we keep in those."""
