"""Multi-label classification: image-level findings in; probabilities, heat maps and boxes out."""
