"""Dataset discovery, reading, caching and augmentation."""
