"""The families of procedural shapes, with their sampling weights."""

from collections.abc import Callable, Mapping

import numpy as np

from train.procedural import creatures, furniture, joinery, machines
from train.procedural.builder import ProgramBuilder

FamilyWeights = Mapping[Callable[[ProgramBuilder], None], float]

RIGID_FAMILY_WEIGHTS: FamilyWeights = {
    furniture.build_chair: 6,
    furniture.build_table: 4,
    furniture.build_sofa: 1,
    furniture.build_cabinet: 2,
    furniture.build_railing: 2,
    joinery.build_window: 1.3,
    joinery.build_crate: 1.5,
    joinery.build_rack: 1.3,
    joinery.build_ladder: 1,
    joinery.build_panel_cabinet: 1.6,
    machines.build_aircraft: 1,
    machines.build_vehicle: 0.7,
    machines.build_lamp: 1.3,
    machines.build_random_assembly: 2,
    machines.build_relief: 1.5,
    machines.build_toy_vehicle: 2,
}
# Shapes whose parts meet without creases.
SMOOTH_FAMILY_WEIGHTS: FamilyWeights = {creatures.build_figure: 1, creatures.build_animal: 1}


def build_random_shape(builder: ProgramBuilder, family_weights: FamilyWeights) -> None:
    """Add one shape to `builder`, from a family that is drawn by weight."""
    weights = np.array(list(family_weights.values()))
    list(family_weights)[builder.rng.choice(len(weights), p=weights / weights.sum())](builder)
