"""The Mahalanobis out-of-distribution detector."""

import numpy as np

from hilum.inference.ood_detection import OodDetector


def test_only_out_of_distribution_embeddings_are_flagged():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(8, 64))
    mean = rng.uniform(15, 25, 64)  # pooled activations are not centered on zero
    embeddings = mean + rng.normal(size=(900, 8)) @ mixing + 0.1 * rng.normal(size=(900, 64))
    detector = OodDetector.from_embeddings(embeddings[:400], np.arange(400))
    held_out = embeddings[400:]
    perturbed = held_out + 0.6 * rng.normal(size=held_out.shape)
    assert np.mean([detector.is_unfamiliar(embedding) for embedding in held_out]) < 0.02
    assert all(detector.is_unfamiliar(embedding) for embedding in perturbed)
