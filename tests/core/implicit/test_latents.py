import numpy as np

from progrip_core.implicit.latents import interpolate_latents


def test_interpolate_latents_different_resolutions_blends_at_higher():
    coarse = np.full((3, 9, 9, 9), 1, np.float32)
    fine = np.full((3, 17, 17, 17), 3, np.float32)
    np.testing.assert_allclose(interpolate_latents(coarse, fine, 0.25), np.full(fine.shape, 1.5), rtol=1e-6)
