"""PyTorch parts that tasks share: backbones, pooling and losses."""
