"""Fine-tuning on unlabeled shapes with PLAD (Jones, Walke and Ritchie 2022)."""
