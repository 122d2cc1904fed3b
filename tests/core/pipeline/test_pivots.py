import numpy as np

from progrip_core.pipeline.inference import infer_parts
from progrip_core.pipeline.pivots import PivotConfig, attach_pivots
from progrip_core.result import Source
from progrip_core.settings import Settings
from tests.fixtures.exact_meshes import join_meshes, make_box, transform_mesh


def test_attach_pivots_probes_do_not_change_the_joint():
    # The bars are inside the bounding box of the housing, so only the probes can exclude their samples.
    bars = [transform_mesh(make_box(0.1, 0.2, 1), (x, 0, 1.5)) for x in (-1, 1)]
    result = infer_parts(Source(join_meshes(make_box(4, 4, 4), *bars)), Settings(find="loose"))
    index = next(index for index, meshed in enumerate(result.built) if len(meshed.origins) == 2)
    expected = attach_pivots(result, PivotConfig(probe_count=PivotConfig.sample_count)).built[index].pivot
    assert np.linalg.norm(expected) > 0.45
    np.testing.assert_allclose(result.built[index].pivot, expected, atol=1e-12)
