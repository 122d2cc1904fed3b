"""Benchmarks of result quality."""
