"""Evaluation: the paper's metrics, and part labels that are consistent across shapes."""
