"""The `mmsca` command."""
