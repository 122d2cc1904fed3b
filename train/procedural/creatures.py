"""Random figures and animals."""

import numpy as np

from progrip_core.geometry.arrays import FloatArray
from train.procedural.builder import (
    IDENTITY_POSES,
    MIRROR_X,
    ROUND_EXPONENT,
    ProgramBuilder,
    Vector,
    X,
    Y,
    Z,
    compose_poses,
    create_linear_array,
)


def add_blob(builder: ProgramBuilder, center: FloatArray, radii: Vector, poses: FloatArray = IDENTITY_POSES) -> None:
    """Add an axis-aligned, roughly ellipsoidal solid with three semi-axes."""
    axis = np.eye(3)[np.argmax(radii)]
    order = np.argsort(radii)
    radii = np.asarray(radii, float)
    half_axis = axis * radii[order[2]]
    builder.add_bar(
        center - half_axis,
        center + half_axis,
        radii[order[:2]],
        poses,
        builder.sample_choice("bulging", "bulging", "padded"),
        np.eye(3)[order[0]],
        section_exponent=builder.sample_choice(2.0, 2.0, 2.5, 4.0),
    )


def add_limb(
    builder: ProgramBuilder, start: FloatArray, end: FloatArray, radius: float, poses: FloatArray, bend: float = 0.12
) -> None:
    """Add a tapering limb that bends by up to about `bend` times its length."""
    t = np.concatenate([[0, 0.02], np.linspace(0.08, 0.92, 8), [0.98, 1]])[:, None]
    knee = builder.rng.normal(size=3) * np.linalg.norm(end - start) * builder.sample_uniform_or_zero(0.7, 0, bend)
    path = start + t * (end - start) + knee * builder.sample_choice(4 * t * (1 - t), 1 - np.abs(2 * t - 1))
    profile = (1 - t * builder.sample_uniform(0, 0.6)) * np.interp(
        t, np.linspace(0, 1, 5), builder.rng.uniform(0.8, 1.2, 5)
    )
    profile[[0, -1]] *= 0.6
    builder.add_sweep(
        path,
        radius * profile * [1, builder.sample_uniform(0.8, 1.25)],
        poses,
        np.eye(3)[np.abs(end - start).argmin()],
        ROUND_EXPONENT,
    )


def add_head(builder: ProgramBuilder, center: FloatArray, radius: float) -> None:
    """Add a head that faces +Z, sometimes with a snout, eyes, ears or a hat."""
    add_blob(builder, center, radius * builder.rng.uniform(0.8, 1.2, 3))
    if builder.sample_bernoulli(0.5):
        add_blob(
            builder,
            center + radius * np.array([0, -0.2, 0.9]),
            radius * np.array([0.4, 0.35, builder.sample_uniform(0.3, 0.9)]),
        )
    if builder.sample_bernoulli(0.6):
        add_blob(
            builder,
            center + radius * np.array([0.42, 0.25, 0.72]),
            radius * builder.sample_uniform(0.14, 0.3) * np.array([1, 1.05, 0.9]),
            MIRROR_X,
        )
    for _ in range(builder.sample_choice(0, 1, 1, 2)):
        direction = np.array(
            [builder.sample_uniform(0.3, 1), builder.sample_uniform(0, 1), builder.sample_uniform(-0.3, 0.2)]
        )
        direction /= np.linalg.norm(direction)
        root = center + 0.7 * radius * direction
        tip = root + radius * builder.sample_uniform(0.6, 1.8) * (direction + Y * builder.sample_uniform(-0.5, 0.5))
        builder.add_bar(
            root,
            tip,
            radius * np.array([builder.sample_uniform(0.08, 0.2), builder.sample_uniform(0.15, 0.45)]),
            MIRROR_X,
            builder.sample_choice("bulging", "tapered"),
            Z,
            section_exponent=ROUND_EXPONENT,
        )
    if builder.sample_bernoulli(0.25):
        builder.add_disc(
            center + Y * radius * 0.7,
            Y,
            radius * builder.sample_uniform(0.8, 1.6),
            radius * builder.sample_uniform(0.08, 0.4),
        )


def build_figure(builder: ProgramBuilder) -> None:
    """Build an upright figure, whose limbs are not always posed symmetrically."""
    half_width = builder.sample_uniform(0.07, 0.18)
    half_height = builder.sample_uniform(0.13, 0.22)
    half_depth = builder.sample_uniform(0.055, 0.13)
    add_blob(builder, np.zeros(3), [half_width, half_height, half_depth])
    head_radius = builder.sample_uniform(0.06, 0.19)
    neck_length = builder.sample_uniform_or_zero(0.4, 0, 0.04)
    if neck_length:
        add_limb(
            builder,
            Y * half_height * 0.7,
            Y * (half_height + neck_length + head_radius * 0.3),
            min(head_radius, half_depth) * 0.5,
            IDENTITY_POSES,
            0,
        )
    add_head(builder, Y * (half_height + head_radius * 0.65 + neck_length), head_radius)
    for is_arm in (True, False):
        radius = builder.sample_uniform(0.02, 0.05) * (1 if is_arm else 1.3)
        length = builder.sample_uniform(0.15, 0.4)
        for poses in [MIRROR_X] if builder.sample_bernoulli(0.6) else [MIRROR_X[:1], MIRROR_X[1:]]:
            angle = builder.sample_uniform(-1.3, 0.5) if is_arm else builder.sample_uniform(-1.57, -1.25)
            direction = np.array([np.cos(angle), np.sin(angle), builder.sample_uniform_or_zero(0.4, -0.3, 0.7)])
            root = (
                np.array([half_width * 0.55, half_height * 0.6, 0])
                if is_arm
                else np.array([max(half_width * 0.5, radius * 1.1), -half_height * 0.6, 0])
            )
            tip = root + direction * length
            add_limb(builder, root, tip, radius, poses)
            if builder.sample_bernoulli(0.75):
                add_blob(
                    builder,
                    tip + Z * radius * (not is_arm),
                    radius * np.array([1.1, builder.sample_uniform(0.7, 1.3), 1.2 if is_arm else 2.1]),
                    poses,
                )
            if is_arm and builder.sample_bernoulli(0.2):
                builder.add_strut(tip - Y * 0.1, tip + Y * builder.sample_uniform(0.1, 0.4), 0.012, poses[:1])
    if builder.sample_bernoulli(0.25):
        builder.add_board(
            (0, 0, -half_depth * 1.2), (half_width * 0.7, half_height * 0.6, half_depth * 0.5), is_padded=True
        )
    if builder.sample_bernoulli(0.25):
        builder.add_torus(
            -Y * half_height * 0.3, Y, (half_width + half_depth) * 0.47, builder.sample_uniform(0.012, 0.025)
        )


def build_animal(builder: ProgramBuilder) -> None:
    """Build an animal with up to four pairs of legs, and sometimes a tail, wings or spines."""
    half_width = builder.sample_uniform(0.07, 0.18)
    half_height = builder.sample_uniform(0.07, 0.18)
    half_length = builder.sample_uniform(0.2, 0.36)
    add_blob(builder, np.zeros(3), [half_width, half_height, half_length])
    head_radius = builder.sample_uniform(0.06, 0.15)
    center = np.array([0, builder.sample_uniform(0, 0.3), half_length + head_radius * builder.sample_uniform(0, 0.8)])
    add_limb(
        builder,
        Z * half_length * 0.6,
        center,
        min(head_radius, half_width) * builder.sample_uniform(0.45, 0.8),
        IDENTITY_POSES,
        0.03,
    )
    add_head(builder, center, head_radius)
    radius = builder.sample_uniform(0.018, 0.055)
    leg_length = half_height + builder.sample_uniform(0.04, 0.3)
    leg_pair_count = builder.sample_choice(0, 1, 2, 2, 2, 2, 3, 4)
    splay = builder.sample_uniform(0.1, 0.3) if leg_pair_count > 2 else builder.sample_uniform_or_zero(0.3, 0, 0.1)
    has_feet = builder.sample_bernoulli(0.5)
    is_regular = builder.sample_bernoulli(0.5)
    for z in (
        [0]
        if is_regular and leg_pair_count
        else np.linspace(-0.6, 0.6, leg_pair_count) * half_length * (leg_pair_count > 1)
    ):
        poses = (
            compose_poses(
                MIRROR_X, create_linear_array(leg_pair_count, Z * 1.2 * half_length / max(leg_pair_count - 1, 1))
            )
            if is_regular
            else MIRROR_X
        )
        foot = np.array([half_width * 0.6 + splay, -leg_length, z + builder.sample_uniform_or_zero(0.5, -0.06, 0.06)])
        add_limb(
            builder,
            np.array([half_width * 0.5, -half_height * 0.2, z]),
            foot,
            radius / (1 + (leg_pair_count > 2)),
            poses,
        )
        if has_feet:
            add_blob(builder, foot + Z * radius * 0.5, radius * np.array([1, 0.7, 1.6]), poses)
    if builder.sample_bernoulli(0.8):
        add_limb(
            builder,
            -Z * half_length * 0.8,
            np.array([0, builder.sample_uniform(-0.2, 0.25), -half_length - builder.sample_uniform(0.05, 0.35)]),
            builder.sample_uniform(0.012, 0.06),
            IDENTITY_POSES,
            0.2,
        )
    if leg_pair_count < 2 or builder.sample_bernoulli(0.2):
        builder.add_bar(
            (half_width * 0.5, half_height * 0.3, 0),
            (
                half_width + builder.sample_uniform(0.1, 0.5),
                builder.sample_uniform(-0.1, 0.3),
                builder.sample_uniform(-0.15, 0.05),
            ),
            (builder.sample_uniform(0.05, 0.15), 0.012),
            MIRROR_X,
            builder.sample_choice("tapered", "bulging"),
            Z,
            section_exponent=ROUND_EXPONENT,
        )
    if builder.sample_bernoulli(0.2):
        builder.add_bar(
            Y * half_height * 0.6,
            Y * (half_height + builder.sample_uniform(0.04, 0.12)),
            (0.012, 0.035),
            create_linear_array(builder.sample_integer(1, 5), Z * half_length * 0.3),
            "tapered",
            X,
            section_exponent=ROUND_EXPONENT,
        )
