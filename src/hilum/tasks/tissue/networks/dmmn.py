"""The six networks of Deep Multi-Magnification Networks (Ho et al. 2021), written from the paper's description.

They take concentric views at 20x, 10x and 5x. In the paper the three have one size. Here a coarser view need only
cover the first and a margin, so that on a large tile each magnification is computed once.

Each constructor takes `base_width`, the channels of the finest level, and `class_count`. The attribute names of
submodules are keys of stored weights, in which `near` is the 10x branch and `far` the 5x branch.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from hilum.tasks.tissue.networks.layers import (
    SegmentationNetwork,
    SegmentationOutput,
    crop_center,
    pool_to_embedding_stride,
    to_float_image,
)

FeaturePyramid = list[torch.Tensor]  # one (B, C, h, w) map per level, the finest first

_LEVEL_COUNT = 5
_VIEW_COUNT = 3
_EMBEDDING_LEVEL = 2
_VGG16_STAGE_DEPTHS = (2, 2, 3, 3, 3)


def _create_double_convolution(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(out_channels, out_channels, 3, padding=1),
        nn.ReLU(inplace=True),
    )


def _create_upsampler(in_channels: int, out_channels: int) -> nn.Module:
    convolution = nn.ConvTranspose2d(in_channels, out_channels, 3, stride=2, padding=1, output_padding=1)
    return nn.Sequential(convolution, nn.ReLU(inplace=True))


def _create_head(in_channels: int, hidden_channels: int, class_count: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, hidden_channels, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(hidden_channels, class_count, 1),
    )


def _get_level_widths(base_width: int) -> list[int]:
    return [base_width * 2**level for level in range(_LEVEL_COUNT)]


def _create_output(logits: torch.Tensor, encoder_levels: FeaturePyramid) -> SegmentationOutput:
    return SegmentationOutput(logits, pool_to_embedding_stride(encoder_levels[_EMBEDDING_LEVEL], 2**_EMBEDDING_LEVEL))


class UNetEncoder(nn.Module):
    """The contracting path of a U-Net."""

    def __init__(self, base_width: int, in_channels: int = 3) -> None:
        super().__init__()
        channel_pairs = pairwise([in_channels, *_get_level_widths(base_width)])
        self.blocks = nn.ModuleList(_create_double_convolution(*channels) for channels in channel_pairs)

    def forward(self, image: torch.Tensor) -> FeaturePyramid:
        levels: FeaturePyramid = []
        for block in self.blocks:
            levels.append(block(functional.max_pool2d(levels[-1], 2) if levels else image))
        return levels


class UNetDecoder(nn.Module):
    """The expanding path of a U-Net, which can concatenate other magnifications' maps before each upsampling.

    Args:
        base_width: The channels of the finest level.
        context_widths: For each level, the total channels of those maps.
    """

    def __init__(self, base_width: int, context_widths: Sequence[int] = (0,) * _LEVEL_COUNT) -> None:
        super().__init__()
        widths = _get_level_widths(base_width)
        self.upsamplers = nn.ModuleList(
            _create_upsampler(widths[level] + context_widths[level], widths[level - 1])
            for level in range(1, _LEVEL_COUNT)
        )
        self.blocks = nn.ModuleList(_create_double_convolution(2 * width, width) for width in widths[:-1])

    def forward(
        self,
        encoder_levels: FeaturePyramid,
        get_context: Callable[[int, torch.Tensor], list[torch.Tensor]] | None = None,
    ) -> FeaturePyramid:
        """Decode all levels. `get_context` maps a level's index and decoded map to the maps to concatenate with it."""
        levels = [encoder_levels[-1]]
        for level in reversed(range(_LEVEL_COUNT - 1)):
            coarser_map = levels[0]
            context_maps = get_context(level + 1, coarser_map) if get_context else []
            upsampled_map = self.upsamplers[level](torch.cat([coarser_map, *context_maps], 1))
            levels.insert(0, self.blocks[level](torch.cat([upsampled_map, encoder_levels[level]], 1)))
        return levels


class ContextUpsampler(nn.Module):
    """Upsamples the central half of a 10x map and the central quarter of a 5x map to the size of a 20x map."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.half_way = _create_upsampler(width, width)
        self.all_way = nn.Sequential(_create_upsampler(width, width), _create_upsampler(width, width))

    def forward(self, map_20x: torch.Tensor, map_10x: torch.Tensor, map_5x: torch.Tensor) -> list[torch.Tensor]:
        height, width = map_20x.shape[2:]
        return [
            self.half_way(crop_center(map_10x, height // 2, width // 2)),
            self.all_way(crop_center(map_5x, height // 4, width // 4)),
        ]


class UNet(SegmentationNetwork):
    """U-Net (Ronneberger et al. 2015). With three views stacked as channels, it is DMMN-S2.

    The pixels of stacked views are not aligned, so DMMN-S2 runs only at the size that it was trained on.
    """

    def __init__(self, base_width: int, class_count: int, view_count: int = 1) -> None:
        super().__init__()
        self.has_dynamic_input_size = view_count == 1
        self.encoder = UNetEncoder(base_width, 3 * view_count)
        self.decoder = UNetDecoder(base_width)
        self.head = _create_head(base_width, base_width, class_count)

    def forward(self, *views: torch.Tensor) -> SegmentationOutput:
        encoder_levels = self.encoder(torch.cat([to_float_image(view) for view in views], 1))
        return _create_output(self.head(self.decoder(encoder_levels)[0]), encoder_levels)


class _MultiEncoderNetwork(SegmentationNetwork):
    def __init__(self, base_width: int) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(UNetEncoder(base_width) for _ in range(_VIEW_COUNT))

    def encode_views(self, views: Sequence[torch.Tensor]) -> list[FeaturePyramid]:
        return [encoder(to_float_image(view)) for encoder, view in zip(self.encoders, views, strict=True)]


class DmmnMS(_MultiEncoderNetwork):
    """DMMN-MS: three encoders and a single decoder, concatenated at every level."""

    def __init__(self, base_width: int, class_count: int) -> None:
        super().__init__(base_width)
        widths = _get_level_widths(base_width)
        self.enlargers = nn.ModuleList(ContextUpsampler(width) for width in widths)
        self.decoder = UNetDecoder(base_width, [2 * width for width in widths])
        self.head = _create_head(_VIEW_COUNT * base_width, base_width, class_count)

    def forward(self, *views: torch.Tensor) -> SegmentationOutput:
        levels_20x, levels_10x, levels_5x = self.encode_views(views)

        def get_context(level: int, map_20x: torch.Tensor) -> list[torch.Tensor]:
            return self.enlargers[level](map_20x, levels_10x[level], levels_5x[level])

        features = self.decoder(levels_20x, get_context)[0]
        return _create_output(self.head(torch.cat([features, *get_context(0, features)], 1)), levels_20x)


class DmmnM2S(_MultiEncoderNetwork):
    """DMMN-M2S: three U-Nets, concatenated once, before the head."""

    def __init__(self, base_width: int, class_count: int) -> None:
        super().__init__(base_width)
        self.decoders = nn.ModuleList(UNetDecoder(base_width) for _ in range(_VIEW_COUNT))
        self.enlarger = ContextUpsampler(base_width)
        self.head = _create_head(_VIEW_COUNT * base_width, base_width, class_count)

    def forward(self, *views: torch.Tensor) -> SegmentationOutput:
        pyramids = self.encode_views(views)
        map_20x, map_10x, map_5x = (decoder(levels)[0] for decoder, levels in zip(self.decoders, pyramids, strict=True))
        features = torch.cat([map_20x, *self.enlarger(map_20x, map_10x, map_5x)], 1)
        return _create_output(self.head(features), pyramids[0])


class DmmnM3(_MultiEncoderNetwork):
    """DMMN-M3: three U-Nets. The 20x decoder concatenates each map of the others that has its own resolution."""

    def __init__(self, base_width: int, class_count: int) -> None:
        super().__init__(base_width)
        self.near = UNetDecoder(base_width)
        self.far = UNetDecoder(base_width)
        # Level n at 20x has the resolution of level n - 1 at 10x, and of level n - 2 at 5x.
        widths = _get_level_widths(base_width)
        context_widths = [sum(widths[max(level - 2, 0) : level]) for level in range(_LEVEL_COUNT)]
        self.decoder = UNetDecoder(base_width, context_widths)
        self.head = _create_head(base_width, base_width, class_count)

    def forward(self, *views: torch.Tensor) -> SegmentationOutput:
        levels_20x, levels_10x, levels_5x = self.encode_views(views)
        decoded_10x = self.near(levels_10x)
        decoded_5x = self.far(levels_5x)

        def get_context(level: int, map_20x: torch.Tensor) -> list[torch.Tensor]:
            context_maps = [decoded_10x[level - 1]]
            if level >= 2:
                context_maps.append(decoded_5x[level - 2])
            return [crop_center(context_map, *map_20x.shape[2:]) for context_map in context_maps]

        return _create_output(self.head(self.decoder(levels_20x, get_context)[0]), levels_20x)


class SegNet(SegmentationNetwork):
    """SegNet (Badrinarayanan et al. 2017): VGG-16's convolutions with batch norm, and a mirror of them that unpools."""

    def __init__(self, base_width: int, class_count: int) -> None:
        super().__init__()
        widths = [3, *(factor * base_width for factor in (1, 2, 4, 8, 8))]
        encoder_channels = [
            [in_channels] + [out_channels] * depth
            for (in_channels, out_channels), depth in zip(pairwise(widths), _VGG16_STAGE_DEPTHS, strict=True)
        ]
        decoder_channels = [channels[::-1] for channels in encoder_channels]
        decoder_channels[0].pop()  # the head mirrors the first convolution
        self.down = nn.ModuleList(_create_segnet_stage(channels) for channels in encoder_channels)
        self.up = nn.ModuleList(_create_segnet_stage(channels) for channels in decoder_channels)
        self.head = nn.Conv2d(base_width, class_count, 3, padding=1)

    def forward(self, view: torch.Tensor) -> SegmentationOutput:
        encoder_levels = []
        features = to_float_image(view)
        for stage in self.down:
            encoder_levels.append(stage(features))
            features = functional.max_pool2d(encoder_levels[-1], 2)
        for level in reversed(range(len(encoder_levels))):
            features = self.up[level](max_unpool(features, encoder_levels[level]))
        return _create_output(self.head(features), encoder_levels)


def _create_segnet_stage(channels: Sequence[int]) -> nn.Module:
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise(channels):
        convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


def max_unpool(pooled: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """Compute `functional.max_unpool2d` with operators that export to ONNX.

    Args:
        pooled: (B, C, h, w) values.
        reference: (B, C, 2h, 2w) map that was pooled. Each value goes to the first maximum of its 2 x 2 window.
    """

    def upsample_nearest(values: torch.Tensor) -> torch.Tensor:
        return functional.interpolate(values, scale_factor=2.0)

    def mark_window_maxima(values: torch.Tensor) -> torch.Tensor:
        return (values >= upsample_nearest(functional.max_pool2d(values, 2))).to(pooled.dtype)

    row_parity = torch.arange(reference.shape[2], device=pooled.device)[:, None] % 2
    column_parity = torch.arange(reference.shape[3], device=pooled.device) % 2
    priority = 4 - (row_parity * 2 + column_parity)  # breaks ties in row-major order
    prioritized_maxima = mark_window_maxima(reference.detach()) * priority.to(pooled.dtype)
    return upsample_nearest(pooled) * mark_window_maxima(prioritized_maxima)


def initialize_weights(network: nn.Module) -> None:
    """Apply He initialization. A transposed convolution of stride 2 has a quarter of its kernel as its fan-in."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and layer.bias is not None:
            fan_in = layer.in_channels * layer.weight[0, 0].numel() / layer.stride[0] ** 2
            nn.init.normal_(layer.weight, std=(2 / fan_in) ** 0.5)
            nn.init.zeros_(layer.bias)
