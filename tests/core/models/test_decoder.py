import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from progrip_core.geometry.topology import is_watertight
from progrip_core.implicit.meshing import evaluate_logit_grid, mesh_part
from progrip_core.models.boxes import OrientedBoxes
from progrip_core.models.decoder import (
    LATENT_CHANNELS,
    LATENT_GRID_EXTENT,
    LatentTable,
    compute_program_occupancy,
    resample_latent,
)


def test_program_occupancy_mixed_resolutions_follows_equations_1_and_2(model):
    latents = [torch.randn(LATENT_CHANNELS, n, n, n) for n in (9, 17)]
    parts = torch.tensor([0, 1, 1, 0])
    axes = torch.tensor(Rotation.random(4, 0).as_matrix()).float() * torch.tensor([1, 1, -1, 1])[:, None, None]
    boxes = OrientedBoxes(torch.tensor([[0.3, 0.2, 0.5], [0.4, 0.4, 0.1]])[parts], 0.2 * torch.randn(4, 3), axes)
    existence = torch.tensor([1.0, 1, 1, 0])
    queries = 0.3 * torch.randn(500, 3)
    instance_occupancies = []
    for index, part in enumerate(parts):
        local_points = (torch.linalg.inv(axes[index]) @ (queries - boxes.centers[index]).T).T / boxes.scales[index]
        grid = (local_points / LATENT_GRID_EXTENT).flip(-1)[None, None, None]
        features = torch.nn.functional.grid_sample(latents[part][None], grid, align_corners=True)[0, :, 0, 0].T
        instance_occupancies.append(existence[index] * model.decoder(features, local_points).sigmoid())
    occupancy = compute_program_occupancy(model.decoder, LatentTable(latents), parts, boxes, existence, queries)
    assert 0.05 < occupancy.mean() < 0.95
    torch.testing.assert_close(occupancy, torch.stack(instance_occupancies).amax(0), atol=0.01, rtol=0)


def test_resample_latent_finer_grid_keeps_logits(model):
    latent = torch.randn(LATENT_CHANNELS, 9, 9, 9)
    counts = np.array([12, 20, 7])
    resampled_logits = evaluate_logit_grid(model.decoder, resample_latent(latent, 33), counts)
    np.testing.assert_allclose(resampled_logits, evaluate_logit_grid(model.decoder, latent, counts), atol=1e-3)


def test_decoder_sphere_latent_meshes_as_closed_outward_ellipsoid(model):
    points = torch.nn.functional.normalize(torch.randn(1, 256, 3), dim=-1)
    box = OrientedBoxes(torch.ones(1, 3), torch.zeros(1, 3), torch.eye(3)[None])
    latent = model.generator.encode_latents(box, points, points)[0]
    mesh = mesh_part(model.decoder, latent, np.array([1.0, 2, 3]), 500)
    volume = (mesh.vertices[mesh.triangles[:, 0]] * mesh.triangle_area_vectors).sum() / 3
    assert is_watertight(mesh.triangles)
    assert 400 <= len(mesh.triangles) <= 500
    assert volume == pytest.approx(4 / 3 * np.pi * 6, rel=0.2)
