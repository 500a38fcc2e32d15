"""Attention feature fusion: parallel channel and spatial attention on VGG-16's last map, joined with its first map."""

from hilum.tasks.classes.networks.vgg import AttentionFusionHead, VggFeatureExtractor, VggHead
from hilum.tasks.classes.recipes.vgg16 import Vgg16Recipe


class AttentionFusionRecipe(Vgg16Recipe):
    """Trains an `AttentionFusionHead`, with the backbone and the schedule of its baseline."""

    name = "attention-fusion"

    def create_head(self, extractor: VggFeatureExtractor, class_count: int) -> VggHead:
        return AttentionFusionHead(extractor.first_channel_count, extractor.last_shape[0], class_count)
