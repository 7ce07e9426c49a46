"""Our speed beside the peer's, on this machine and in one run."""
