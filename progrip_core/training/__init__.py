"""Losses, optimizers, the training loop, unsupervised training and fine-tuning."""
