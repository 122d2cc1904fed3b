"""Construction of linked objects from an inference result."""
