"""Starting a process of our own quickly."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """torch and nnU-Net make many lasting objects, which Python would search for garbage over and over."""
    gc.disable()
    modules = len(sys.modules)
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
            atexit.register(gc.unfreeze)  # Or the triton of torch 2.15 prints its objects as leaks.
        gc.enable()
