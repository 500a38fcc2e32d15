"""Single-label classification and ordinal grading: one label per image in; probabilities and heat maps out."""
