"""Parts as implicit functions: decomposition, latent fitting and meshing."""
