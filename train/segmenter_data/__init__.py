"""The segmenter's training data: models that are augmented, arranged into scenes and fused into labeled clouds."""
