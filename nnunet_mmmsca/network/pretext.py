"""What a U-Net learns from scans without labels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_mmmsca.network.plan import Conv

EMBEDDING = 64
TEMPERATURE = 0.1
MOST_PLACES = 2048  # That are told apart at one level. The loss's memory grows with their square.
CONTRAST_WEIGHT = 0.1


class PretextNetwork(nn.Module):
    """Takes two views of each patch, the first views first. Its state holds the U-Net's under the same names.

    Returns the first views restored by the decoder, and then an embedding of every view at each lower level.
    """

    def __init__(self, unet: nn.Module, *, conv: Conv, widths: Sequence[int]) -> None:
        super().__init__()
        self.encoder, self.decoder = unet.get_submodule("encoder"), unet.get_submodule("decoder")
        self.projections = nn.ModuleList(
            nn.Sequential(conv(width, width, 1), nn.LeakyReLU(), conv(width, EMBEDDING, 1))
            for width in widths[len(widths) // 2 :]
        )

    def forward(self, views: Tensor) -> list[Tensor]:
        skips = self.encoder(views)
        lower = skips[-len(self.projections) :]
        restored = self.decoder([skip[: len(views) // 2] for skip in skips])
        return [restored, *(project(skip) for project, skip in zip(self.projections, lower, strict=True))]


class PretextLoss(nn.Module):
    """The squared error of the restored patches, and the contrastive loss of the embeddings."""

    def forward(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
        (restored, *embeddings), (images,) = outputs, targets
        contrast = torch.stack([info_nce(*each.chunk(2)) for each in embeddings]).mean()
        return functional.mse_loss(restored, images) + CONTRAST_WEIGHT * contrast


def info_nce(first: Tensor, second: Tensor) -> Tensor:
    """Each place in one view must find itself in the other, among the places of every patch in the batch.

    The second view is mirrored along its last axis.
    """
    one, other = (each.movedim(1, -1).flatten(0, -2) for each in (first, second.flip(-1)))
    places = torch.randperm(len(one), device=one.device)[:MOST_PLACES]
    with torch.autocast(one.device.type, enabled=False):
        similarity = functional.normalize(one[places]) @ functional.normalize(other[places]).T / TEMPERATURE
    own = torch.arange(len(places), device=one.device)
    return (functional.cross_entropy(similarity, own) + functional.cross_entropy(similarity.T, own)) / 2
