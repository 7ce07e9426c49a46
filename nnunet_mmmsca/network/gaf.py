"""Gated attention fusion (GAF), and the concatenation that it replaces."""

import torch
from torch import Tensor, nn

from nnunet_mmmsca.network.plan import Conv


class GAF(nn.Module):
    """`α = σ(W·[F_enc, F_dec] + b)` and `F = α·F_dec + (1 − α)·F_enc`, with one α per channel and voxel.

    `W` is held as its two halves, so that no concatenated copy of the inputs is kept for the backward pass.
    """

    def __init__(self, conv: Conv, *, width: int) -> None:
        super().__init__()
        self.width = width
        self.from_encoder = conv(width, width, 1, bias=False)
        self.from_decoder = conv(width, width, 1)

    def forward(self, encoded: Tensor, decoded: Tensor) -> Tensor:
        alpha = self.from_encoder(encoded).add_(self.from_decoder(decoded)).sigmoid_()
        return torch.lerp(encoded.to(decoded.dtype), decoded, alpha)  # Under autocast a norm may return float32.


class Concatenation(nn.Module):
    """nnU-Net's own skip connection, for the ablation."""

    def __init__(self, *, width: int) -> None:
        super().__init__()
        self.width = 2 * width

    def forward(self, encoded: Tensor, decoded: Tensor) -> Tensor:
        return torch.cat((decoded, encoded), dim=1)
