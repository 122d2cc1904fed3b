"""Inference and corrections: selects among the exact, fused and implicit stages."""
