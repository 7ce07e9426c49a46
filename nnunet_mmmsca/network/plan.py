"""The U-Net that nnU-Net planned, as typed values."""

from __future__ import annotations

import pydoc
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from torch import nn

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.utils.files import JsonObject

Conv = type[nn.Conv2d] | type[nn.Conv3d]

_PACKAGE = "dynamic_network_architectures."
_DEPTH_KEYS = {"PlainConvUNet": "n_conv_per_stage", "ResidualEncoderUNet": "n_blocks_per_stage"}


@dataclass(frozen=True)
class BlockStyle:
    """What every convolution block shares. The names are those of dynamic-network-architectures."""

    conv_op: Conv
    conv_bias: bool = False
    norm_op: type[nn.Module] | None = None
    norm_op_kwargs: JsonObject | None = None
    dropout_op: type[nn.Module] | None = None
    dropout_op_kwargs: JsonObject | None = None
    nonlin: type[nn.Module] = nn.LeakyReLU
    nonlin_kwargs: JsonObject | None = None

    def activation(self) -> nn.Module:
        return self.nonlin(**(self.nonlin_kwargs or {}))


@dataclass(frozen=True)
class UNetPlan:
    """The planned U-Net: one entry per encoder stage, top down. The decoder has one fewer, from the bottom up."""

    style: BlockStyle
    residual: bool
    widths: Sequence[int]
    kernels: Sequence[Sequence[int]]
    strides: Sequence[Sequence[int]]
    encoder_depths: Sequence[int]
    decoder_depths: Sequence[int]

    @classmethod
    def from_architecture(cls, architecture: JsonObject) -> UNetPlan:
        """Read the `architecture` entry of a configuration in the plans."""
        depth_key = _depth_key(architecture["network_class_name"])
        options = dict(architecture["arch_kwargs"])
        for key in architecture["_kw_requires_import"]:
            options[key] = _locate(options[key])
        style = _take_style(options)
        stages, axes = options.pop("n_stages"), 2 if style.conv_op is nn.Conv2d else 3
        plan = cls(
            style=style,
            residual=depth_key == "n_blocks_per_stage",
            widths=_take(options, "features_per_stage", stages),
            kernels=[_spread(kernel, axes, "a kernel") for kernel in _take(options, "kernel_sizes", stages)],
            strides=[_spread(stride, axes, "a stride") for stride in _take(options, "strides", stages)],
            encoder_depths=_take(options, depth_key, stages),
            decoder_depths=_take(options, "n_conv_per_stage_decoder", stages - 1),
        )
        if stages < 2:
            raise _cannot_serve(f"it needs at least 2 stages, not {stages}")
        if unknown := sorted(key for key, value in options.items() if value):
            raise _cannot_serve(f"it does not support the architecture options {unknown}")
        return plan


def _cannot_serve(reason: str) -> MMSCAError:
    return MMSCAError(f"The network cannot be built from these plans: {reason}.")


def _depth_key(network_class: str) -> str:
    name = network_class.rpartition(".")[2]
    if not network_class.startswith(_PACKAGE) or name not in _DEPTH_KEYS:
        raise _cannot_serve(f"it extends nnU-Net's {' or '.join(_DEPTH_KEYS)}, not {network_class!r}")
    return _DEPTH_KEYS[name]


def _locate(name: str | None) -> object:
    found = pydoc.locate(name) if name else None
    if name and found is None:
        raise _cannot_serve(f"{name!r} cannot be imported")
    return found


def _take_style(options: JsonObject) -> BlockStyle:
    if options.get("conv_op") not in (nn.Conv2d, nn.Conv3d):
        raise _cannot_serve(f"conv_op must be Conv2d or Conv3d, not {options.get('conv_op')!r}")
    if options.get("nonlin") is None:
        raise _cannot_serve("its global context acts through the non-linearity, and nonlin is not set")
    return BlockStyle(**{each.name: options.pop(each.name) for each in fields(BlockStyle) if each.name in options})


def _take(options: JsonObject, key: str, count: int) -> list[Any]:
    if key not in options:
        raise _cannot_serve(f"{key} is missing")
    return _spread(options.pop(key), count, key)


def _spread(value: Any, count: int, name: str) -> list[Any]:
    """Return a list of `count` entries. The plans may give one number where every entry is the same."""
    values = [value] * count if isinstance(value, int) else list(value)
    if len(values) != count:
        raise _cannot_serve(f"{name} must have {count} entries, not {value!r}")
    return values
