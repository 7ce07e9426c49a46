"""The network and the loss for self-supervised pre-training of a U-Net on unlabelled scans."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_mmmsca.network.plan import Conv

EMBEDDING = 64
TEMPERATURE = 0.1
MAX_PLACES = 2048  # Voxel positions contrasted at one level. The loss's memory grows with their square.
CONTRAST_WEIGHT = 0.1


class PretextNetwork(nn.Module):
    """A U-Net with projection heads. The U-Net's weights keep their names in the state dict.

    The input has two views of each patch, all first views first. The output is the decoder's reconstruction of the
    first views, followed by an embedding of every view at each lower level.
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
    """The squared error of the reconstructed patches plus the contrastive loss of the embeddings."""

    def forward(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
        (restored, *embeddings), (images,) = outputs, targets
        contrast = torch.stack([info_nce(*each.chunk(2)) for each in embeddings]).mean()
        return functional.mse_loss(restored, images) + CONTRAST_WEIGHT * contrast


def info_nce(first: Tensor, second: Tensor) -> Tensor:
    """Return the InfoNCE loss of matching each position across the views, among the positions of the whole batch.

    The second view is mirrored along its last axis.
    """
    one, other = (each.movedim(1, -1).flatten(0, -2) for each in (first, second.flip(-1)))
    positions = torch.randperm(len(one), device=one.device)[:MAX_PLACES]
    with torch.autocast(one.device.type, enabled=False):
        similarity = functional.normalize(one[positions]) @ functional.normalize(other[positions]).T / TEMPERATURE
    targets = torch.arange(len(positions), device=one.device)
    return (functional.cross_entropy(similarity, targets) + functional.cross_entropy(similarity.T, targets)) / 2
