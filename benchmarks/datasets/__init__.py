"""The benchmark's inputs and their ground truth."""
