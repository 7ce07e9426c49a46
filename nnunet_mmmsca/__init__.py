"""MM-MSCA-AF for nnU-Net v2. Every Python start-up imports this module, so it imports nothing."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nnunet_mmmsca.inference.segmenter import Segmenter


def __getattr__(name: str) -> "type[Segmenter]":
    if name != "Segmenter":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import os

    # Huge pages for feature maps save the kernel much work. torch reads this at its first allocation.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from nnunet_mmmsca.inference.segmenter import Segmenter

    return Segmenter
