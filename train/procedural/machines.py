"""Random aircraft, vehicles, lamps, reliefs and arbitrary assemblies."""

from itertools import pairwise

import numpy as np

from progrip_core.geometry.arrays import FloatArray
from train.procedural.builder import (
    IDENTITY_POSES,
    MIRROR_X,
    MIRROR_XZ,
    ROUND_EXPONENT,
    ProgramBuilder,
    X,
    Y,
    Z,
    compose_poses,
    create_linear_array,
    create_radial_array,
)
from train.procedural.creatures import add_blob


def add_wing(builder: ProgramBuilder, root: FloatArray, span: FloatArray, chord: float, poses: FloatArray) -> None:
    """Add a tapered, swept-back wing from `root` along the vector `span`."""
    tip = root + span - Z * np.linalg.norm(span) * builder.sample_uniform(0, 0.4)
    builder.add_bar(
        root,
        tip,
        (chord, max(chord * builder.sample_uniform(0.08, 0.16), 0.006)),
        poses,
        "tapered",
        Z,
        section_exponent=ROUND_EXPONENT,
    )


def build_aircraft(builder: ProgramBuilder) -> None:
    """Build an airplane that faces +Z."""
    body_radius = builder.sample_uniform(0.035, 0.08)
    span = builder.sample_uniform(0.3, 0.6)
    builder.set_label("body")
    builder.add_bar(
        -Z / 2,
        Z / 2,
        body_radius,
        profile=builder.sample_choice("bulging", "padded"),
        section_exponent=ROUND_EXPONENT,
        bend=Y * builder.sample_uniform(-0.02, 0),
    )
    root = np.array(
        [body_radius * 0.3, body_radius * builder.sample_choice(-0.6, -0.6, 0.8), builder.sample_uniform(0, 0.2)]
    )
    dihedral = builder.sample_uniform(0, 0.1)
    builder.set_label("wing")
    add_wing(builder, root, (X + Y * dihedral) * span, builder.sample_uniform(0.06, 0.11), MIRROR_X)
    fin_height = builder.sample_uniform(0.1, 0.2)
    builder.set_label("fin")  # and the tailplane
    add_wing(builder, -Z * 0.4, Y * fin_height, builder.sample_uniform(0.04, 0.08), IDENTITY_POSES)
    add_wing(
        builder,
        builder.sample_choice(0.1, 0.1, 0.9) * fin_height * Y - Z * 0.43,
        X * span * builder.sample_uniform(0.25, 0.4),
        builder.sample_uniform(0.03, 0.05),
        MIRROR_X,
    )
    builder.set_label("engine")
    radius = builder.sample_uniform(0.015, 0.035)
    engine = builder.sample_choice(
        root + np.array([span * 0.25, -radius * builder.sample_uniform(0, 1), 0.04]),
        np.array([body_radius + radius * 0.7, 0.02, -0.27]),
    )
    engines = compose_poses(
        MIRROR_X,
        create_linear_array(
            builder.sample_choice(1, 1, 2) if engine[2] > 0 else 1,
            np.array([0.28, 0.28 * dihedral, -0.06]) * span,
            False,
        ),
    )
    builder.add_bar(
        engine + Z * 0.06,
        engine - Z * 0.06,
        radius,
        engines,
        builder.sample_choice("tapered", "padded", "bulging"),
        section_exponent=ROUND_EXPONENT,
    )
    if builder.sample_bernoulli(0.35):
        blades = compose_poses(engines, create_radial_array(builder.sample_integer(2, 4), Z, engine))
        builder.add_bar(
            engine + Z * 0.06,
            engine + Z * 0.06 + Y * 0.08,
            (0.009, 0.004),
            blades,
            side=X,
            section_exponent=ROUND_EXPONENT,
        )
    if builder.sample_bernoulli(0.7):
        builder.set_label("body")  # the landing gear
        axle = np.array(
            [
                span * builder.sample_uniform(0.12, 0.2),
                -body_radius - builder.sample_uniform(0.03, 0.06),
                root[2] - 0.03,
            ]
        )
        wheel_radius = builder.sample_uniform(0.012, 0.03)
        builder.add_bar(axle, (axle[0], root[1], axle[2]), 0.006, MIRROR_X, section_exponent=ROUND_EXPONENT)
        builder.add_disc(
            axle,
            X,
            wheel_radius,
            wheel_radius * 0.3,
            compose_poses(MIRROR_X, create_linear_array(builder.sample_integer(1, 2), X * wheel_radius * 1.5)),
        )


def add_wheel(builder: ProgramBuilder, center: FloatArray, radius: float, poses: FloatArray) -> None:
    """Add a rim, a hub and spokes around the X axis."""
    builder.add_torus(center, X, radius, radius * builder.sample_uniform(0.04, 0.14), poses)
    builder.add_disc(center, X, radius * builder.sample_uniform(0.12, 0.25), radius * 0.15, poses)
    builder.add_strut(
        center,
        center + Y * radius,
        radius * builder.sample_uniform(0.03, 0.07),
        compose_poses(poses, create_radial_array(builder.sample_integer(3, 10), X, center)),
    )


def build_vehicle(builder: ProgramBuilder) -> None:
    """Build a car, a truck or a cart."""
    half_width = builder.sample_uniform(0.12, 0.25)
    half_height = builder.sample_uniform(0.02, 0.12)
    radius = builder.sample_uniform(0.05, 0.16)
    is_padded = builder.sample_bernoulli(0.5)
    builder.add_board(Y * half_height, (half_width, half_height, 0.5), is_padded=is_padded)
    builder.add_board(
        (0, 2.5 * half_height, builder.sample_uniform(-0.2, 0.2)),
        (half_width * 0.85, half_height, builder.sample_uniform(0.1, 0.28)),
        is_padded=is_padded,
    )
    axle_count = builder.sample_choice(2, 2, 3)
    hubs = compose_poses(MIRROR_X, create_linear_array(axle_count, Z * 0.7 / (axle_count - 1)))
    hub = X * (half_width + builder.sample_uniform(-0.01, 0.03))
    if radius > 0.12 and axle_count == 2:
        add_wheel(builder, hub + X * 0.02, radius, hubs)
    else:
        builder.add_disc(hub, X, radius, builder.sample_uniform(0.015, 0.045), hubs)
    for _ in range(builder.sample_integer(1, 3)):
        builder.add_ornament(
            (
                half_width * builder.sample_uniform(0.4, 1),
                half_height * builder.sample_uniform(1, 2),
                builder.sample_choice(-0.5, 0.5),
            ),
            builder.sample_uniform(0.02, 0.05),
            MIRROR_X,
        )


def build_lamp(builder: ProgramBuilder) -> None:
    """Build a chandelier, a fan, a coat stand or a ship's wheel."""
    if builder.sample_bernoulli(0.2):
        add_wheel(
            builder,
            np.zeros(3),
            0.5,
            create_linear_array(builder.sample_integer(1, 2), X * builder.sample_uniform(0.2, 0.6)),
        )
        return
    height = builder.sample_uniform(0.2, 0.9)
    arm_length = builder.sample_uniform(0.12, 0.45)
    radius = builder.sample_uniform(0.007, 0.02)
    arms = create_radial_array(builder.sample_integer(2, 8))
    builder.add_strut((0, 0, 0), Y * height, radius * 2)
    builder.add_disc(Y * height, Y, builder.sample_uniform(0.05, 0.2), builder.sample_uniform(0.008, 0.03))
    builder.add_ornament((0, 0, 0), builder.sample_uniform(0.04, 0.12))
    tip = np.array([arm_length, builder.sample_uniform(-0.15, 0.2), 0])
    if builder.sample_bernoulli(0.25):
        builder.add_bar(
            (0, 0, 0),
            X * arm_length,
            (arm_length * builder.sample_uniform(0.08, 0.18), 0.006),
            arms,
            "padded",
            Z + Y * builder.sample_uniform(0, 0.5),
        )
        return
    builder.add_tube(
        [(0, 0, 0), (arm_length / 2, builder.sample_uniform(-0.2, 0.2), 0), tip - Y * 0.1, tip], radius, arms, side=Z
    )
    for _ in range(builder.sample_integer(1, 2)):
        size = arm_length * builder.sample_uniform(0.1, 0.3)
        builder.add_ornament(tip + Y * size * 0.7, size, arms)
        tip = tip + Y * size * 1.5


def build_random_assembly(builder: ProgramBuilder) -> None:
    """Build a body with arrays of fittings on it, and on one another."""
    half_extents = builder.rng.uniform(0.05, 0.35, 3)
    if is_round := builder.sample_bernoulli(0.4):
        builder.add_bar(
            -Y * half_extents[1],
            Y * half_extents[1],
            half_extents[0],
            profile=builder.sample_choice("even", "turned", "bulging", "padded"),
            section_exponent=ROUND_EXPONENT,
        )
    elif builder.sample_bernoulli(0.3):
        builder.add_ornament((0, 0, 0), float(half_extents.max()) * 1.2)
    else:
        builder.add_board((0, 0, 0), half_extents, is_padded=builder.sample_bernoulli(0.4))
    for _ in range(builder.sample_integer(0, 4)):
        axis = 0 if is_round else builder.sample_integer(0, 2)
        normal = np.eye(3)[axis]
        array_axis = (axis + builder.sample_integer(1, 2)) % 3
        position = builder.rng.uniform(0.2, 0.8, 3) * half_extents * (1 - normal) + normal * half_extents * 0.95
        if is_round:
            position = position * (0.9, builder.sample_uniform(-1, 1), 0)
            poses = create_radial_array(builder.sample_choice(2, builder.sample_integer(3, 14)))
        elif builder.sample_bernoulli(0.5):
            position[array_axis] = 0
            count = builder.sample_integer(2, 8)
            poses = create_linear_array(count, np.eye(3)[array_axis] * 1.8 * half_extents / count)
        else:
            poses = builder.sample_choice(IDENTITY_POSES, MIRROR_X, MIRROR_XZ)
        for _ in range(builder.sample_integer(1, 3)):
            size = builder.sample_uniform(0.03, 0.2) / len(poses) ** 0.5
            if builder.sample_bernoulli(0.5):
                builder.add_ornament(position + normal * size * 0.6, size, poses)
                position = position + normal * size * 1.3
            else:
                end = position + (
                    normal + builder.rng.normal(size=3) * builder.sample_uniform_or_zero(0.4, 0, 0.5)
                ) * builder.sample_uniform(0.05, 0.3)
                builder.add_strut(position, end, size * 0.35, poses)
                position = end


def build_relief(builder: ProgramBuilder) -> None:
    """Build shallow panels, bars, keys and buttons on a slab."""
    half_extents = np.array([0.5, builder.sample_uniform(0.015, 0.2), builder.sample_uniform(0.15, 0.5)])
    builder.add_board((0, 0, 0), half_extents, is_padded=builder.sample_bernoulli(0.2))
    bands = np.linspace(-0.85, 0.85, builder.sample_integer(2, 4)) * half_extents[2]
    for low, high in pairwise(bands):
        column_count = builder.sample_integer(1, 9)
        row_count = builder.sample_choice(1, 1, 2, 3)
        height = builder.sample_uniform(0.005, 0.025)
        pitch = np.array([0.85 / column_count, 0, (high - low) / row_count])
        poses = compose_poses(create_linear_array(column_count, X * pitch), create_linear_array(row_count, Z * pitch))
        center = np.array([0, half_extents[1], (low + high) / 2])
        size = pitch / 2 * builder.rng.uniform(0.25, 0.85, 3)
        if builder.sample_bernoulli(0.3):
            builder.add_disc(center, Y, min(size[0], size[2]), height, poses)
        elif builder.sample_bernoulli(0.3):  # bars of graded length
            for index, pose in enumerate(create_linear_array(column_count, X * pitch)):
                builder.add_board(
                    center, (size[0], height, (high - low) * 0.45 * (1 - 0.06 * index)), pose[None], is_padded=False
                )
        else:
            builder.add_board(center, size + Y * height, poses, is_padded=builder.sample_bernoulli(0.3))
    if builder.sample_bernoulli(0.4):
        builder.add_ornament(half_extents * (0.8, -1, 0.8), builder.sample_uniform(0.03, 0.07), MIRROR_XZ)


def build_toy_vehicle(builder: ProgramBuilder) -> None:
    """Build a compact vehicle whose wheels lie close against its body."""
    half_width = builder.sample_uniform(0.12, 0.28)
    half_height = builder.sample_uniform(0.06, 0.22)
    radius = builder.sample_uniform(0.06, 0.17)
    builder.add_board(
        Y * (half_height - radius * builder.sample_uniform(0, 0.6)),
        (half_width, half_height, 0.5),
        is_padded=builder.sample_bernoulli(0.7),
    )
    thickness = builder.sample_uniform(0.02, 0.06)
    axle_count = builder.sample_choice(2, 2, 2, 3)
    hubs = compose_poses(
        MIRROR_X,
        create_linear_array(
            axle_count, Z * min(builder.sample_uniform(0.5, 0.75), 1 - 1.5 * radius) / (axle_count - 1)
        ),
    )
    radius = min(radius, 0.36 / axle_count)
    hub = X * (half_width + thickness * builder.sample_uniform(-0.5, 1))
    builder.add_disc(hub, X, radius, thickness, hubs)
    if builder.sample_bernoulli(0.6):
        builder.add_disc(
            hub + X * thickness * 0.8,
            X,
            radius * builder.sample_uniform(0.15, 0.6),
            thickness * builder.sample_uniform(0.3, 0.6),
            hubs,
        )
    for _ in range(builder.sample_integer(0, 3)):
        center = np.array([0, 2 * half_height, builder.sample_uniform(-0.3, 0.3)])
        poses = create_linear_array(builder.sample_choice(1, 1, 2, 3), Z * builder.sample_uniform(0.15, 0.25))
        style = builder.sample_integer(0, 2)
        if style == 0:
            builder.add_ornament(center, builder.sample_uniform(0.04, 0.09), poses)
        elif style == 1:
            half_extents = (half_width * 0.85, builder.sample_uniform(0.03, 0.12), builder.sample_uniform(0.08, 0.25))
            builder.add_board(center, half_extents, is_padded=builder.sample_bernoulli(0.6))
        else:
            add_blob(builder, center, builder.sample_uniform(0.05, 0.1) * np.array([1, 1.3, 1]), poses)
