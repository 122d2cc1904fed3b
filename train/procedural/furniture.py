"""Random chairs, tables, sofas, cabinets and beds."""

import numpy as np

from progrip_core.geometry.arrays import FloatArray
from train.procedural.builder import (
    IDENTITY_POSES,
    MIRROR_X,
    MIRROR_XZ,
    MIRROR_Z,
    ProgramBuilder,
    X,
    Y,
    Z,
    compose_poses,
    create_linear_array,
    create_radial_array,
)


def add_slats(
    builder: ProgramBuilder, start: FloatArray, end: FloatArray, span: FloatArray, poses: FloatArray = IDENTITY_POSES
) -> None:
    """Add a row of bars from `start` to `end`, spread across the vector `span`."""
    count = builder.sample_choice(builder.sample_integer(2, 5), builder.sample_integer(3, 11))
    pitch = float(np.linalg.norm(span)) / count
    poses = compose_poses(poses, create_linear_array(count, span / count))
    if builder.sample_bernoulli(0.35):
        builder.add_strut(start, end, min(pitch * 0.3, builder.sample_uniform(0.006, 0.018)), poses)
        return
    bend = np.cross(end - start, span) * builder.sample_uniform_or_zero(0.25, -0.4, 0.4)
    radii = (pitch * builder.sample_uniform(0.15, 0.45), builder.sample_uniform(0.005, 0.016))
    builder.add_bar(
        start,
        end,
        radii,
        poses,
        side=span / np.linalg.norm(span),
        bend=bend,
        section_exponent=builder.sample_choice(6.0, 30.0),
    )


def add_four_legs(builder: ProgramBuilder, half_width: float, half_depth: float, height: float, radius: float) -> None:
    """Add four legs with aprons and stretchers under a top at `height`, in bars of about `radius`."""
    splay = (
        np.array([builder.sample_uniform_or_zero(0.3, 0, 0.2), 0, builder.sample_uniform_or_zero(0.35, 0, 0.2)])
        * height
    )
    top = np.array([half_width, height, half_depth])

    def get_leg_point(fraction: float) -> FloatArray:
        return top + (splay - Y * height) * fraction

    if builder.sample_bernoulli(0.7):
        builder.add_strut(top, get_leg_point(1), radius, MIRROR_XZ)
    else:
        builder.add_strut(top, get_leg_point(1), radius, MIRROR_X)
        builder.add_strut(
            top * (1, 1, -1),
            get_leg_point(1) * (1, 1, -1) - Z * builder.sample_uniform(0, 0.08),
            radius * builder.sample_uniform(0.9, 1.2),
            MIRROR_X,
        )
    if builder.sample_bernoulli(0.6):
        apron_half_height = builder.sample_uniform(0.012, 0.05)
        radii = (max(radius * builder.sample_uniform(0.3, 0.85), 0.005), apron_half_height)
        builder.add_bar(
            top * (-1, 1, 1) - Y * apron_half_height,
            top - Y * apron_half_height,
            radii,
            MIRROR_Z,
            side=Z,
            section_exponent=30.0,
        )
        builder.add_bar(
            top * (1, 1, -1) - Y * apron_half_height,
            top - Y * apron_half_height,
            radii,
            MIRROR_X,
            side=X,
            section_exponent=30.0,
        )
    if builder.sample_bernoulli(0.55):
        level = builder.sample_uniform(0.3, 0.85)
        for _ in range(builder.sample_choice(1, 1, 2)):
            position = get_leg_point(level)
            stretcher_radius = radius * builder.sample_uniform(0.4, 0.9)
            builder.add_strut(position * (1, 1, -1), position, stretcher_radius, MIRROR_X)
            position = (
                get_leg_point(level - builder.sample_uniform_or_zero(0.5, 0.03, 0.15))
                if (is_paired := builder.sample_bernoulli(0.7))
                else position * (1, 1, 0)
            )
            builder.add_strut(
                position * (-1, 1, 1), position, stretcher_radius, MIRROR_Z if is_paired else IDENTITY_POSES
            )
            level -= builder.sample_uniform(0.15, 0.25)
    elif builder.sample_bernoulli(0.3):
        position = get_leg_point(builder.sample_uniform(0.3, 0.8))
        builder.add_board(position * Y, (position[0], builder.sample_uniform(0.004, 0.015), position[2]))
    elif builder.sample_bernoulli(0.2):
        builder.add_bar(top * (0.6, 1, 1), get_leg_point(0.4), radius * 0.5, MIRROR_XZ)
    if builder.sample_bernoulli(0.2):
        builder.add_ornament(get_leg_point(1), radius * builder.sample_uniform(1, 2), MIRROR_XZ)


def add_pedestal(builder: ProgramBuilder, half_width: float, half_depth: float, height: float, radius: float) -> None:
    """Add a column on a base or on arms under a top at `height`, in bars of about `radius`."""
    hub_height = builder.sample_uniform(0.05, 0.4) * height
    arm_length = min(half_width, half_depth) * builder.sample_uniform(0.9, 1.5)
    builder.add_strut(Y * height, Y * hub_height * 0.8, radius * builder.sample_uniform(1, 2))
    if builder.sample_bernoulli(0.2):
        builder.add_bar(
            (0, 0, 0),
            Y * hub_height,
            arm_length * 0.8,
            profile="tapered",
            section_exponent=builder.sample_choice(2.0, 2.0, 30.0),
        )
        return
    arms = create_radial_array(builder.sample_integer(3, 6))
    builder.add_bar(
        Y * hub_height,
        X * arm_length,
        (radius, radius * builder.sample_uniform(1, 1.6)),
        arms,
        builder.sample_choice("even", "tapered"),
        Z,
        Y * builder.sample_uniform_or_zero(0.5, 0, 0.05),
    )
    if builder.sample_bernoulli(0.5):
        wheel_radius = builder.sample_uniform(0.018, 0.035)
        builder.add_disc(
            X * arm_length - Y * (wheel_radius + radius * 0.6),
            Z,
            wheel_radius,
            wheel_radius * builder.sample_uniform(0.4, 0.9),
            arms,
        )
    if builder.sample_bernoulli(0.4):
        builder.add_disc(Y * hub_height, Y, radius * 2.5, radius * 2)


def add_radial_legs(
    builder: ProgramBuilder, half_width: float, half_depth: float, height: float, radius: float
) -> None:
    """Add a ring of legs under a top at `height`, in bars of about `radius`."""
    count = builder.sample_integer(3, 6)
    top_radius = min(half_width, half_depth) * builder.sample_uniform(0.3, 0.9)
    foot_radius = min(half_width, half_depth) * builder.sample_uniform(0.8, 1.4)
    builder.add_strut((top_radius, height, 0), (foot_radius, 0, 0), radius, create_radial_array(count))
    level = builder.sample_uniform(0.3, 0.8)
    position = np.array([top_radius + (foot_radius - top_radius) * level, height * (1 - level), 0])
    if builder.sample_bernoulli(0.35):
        builder.add_torus(position * Y, Y, position[0], radius * 0.7)
    elif builder.sample_bernoulli(0.6):
        builder.add_strut(
            position, create_radial_array(count)[1, :3, :3] @ position, radius * 0.65, create_radial_array(count)
        )


def add_trestles(builder: ProgramBuilder, half_width: float, half_depth: float, height: float, radius: float) -> None:
    """Add two trestles under a top at `height`, in bars of about `radius`."""
    style = builder.sample_integer(0, 4)
    if style == 0:
        builder.add_tube(
            [
                (half_width, height, half_depth),
                (half_width, 0, half_depth * builder.sample_uniform(0.9, 1.3)),
                (half_width, 0, -half_depth),
                (half_width, height, -half_depth),
            ][: builder.sample_choice(3, 4, 4)],
            radius * 0.7,
            MIRROR_X,
        )
    elif style == 1:
        builder.add_tube(
            [
                (half_width, 0, half_depth * 1.2),
                (half_width, height - radius, half_depth * 0.8),
                (half_width, height - radius, -half_depth * 0.8),
                (half_width, 0, -half_depth * 1.2),
            ],
            radius * 0.7,
            MIRROR_X,
        )
    elif style == 2:
        builder.add_board((half_width, height / 2, 0), (radius * 0.7, height / 2, half_depth), MIRROR_X)
    elif style == 3:
        builder.add_bar(
            (half_width, height, half_depth), (half_width, 0, -half_depth), (radius * 0.6, radius), MIRROR_X, side=X
        )
        builder.add_bar(
            (half_width - radius * 1.2, height, -half_depth),
            (half_width - radius * 1.2, 0, half_depth),
            (radius * 0.6, radius),
            MIRROR_X,
            side=X,
        )
    else:
        builder.add_strut(
            (half_width, height, 0),
            (half_width, 0, 0),
            radius * 1.2,
            builder.sample_choice(MIRROR_X, compose_poses(MIRROR_X, create_linear_array(2, Z * half_depth))),
        )
        builder.add_bar(
            (half_width, 0, -half_depth),
            (half_width, 0, half_depth),
            radius * 1.4,
            compose_poses(
                MIRROR_X, create_linear_array(builder.sample_integer(1, 2), Y * (height - radius), centered=False)
            ),
        )
    if builder.sample_bernoulli(0.6):
        builder.add_strut(
            (-half_width, height / 2, 0),
            (half_width, height / 2, 0),
            radius * 0.7,
            builder.sample_choice(IDENTITY_POSES, create_linear_array(2, Z * 2 * half_depth)),
        )


def add_platform(
    builder: ProgramBuilder, label: str, half_width: float, half_depth: float, height: float, is_padded: bool
) -> None:
    """Add a top with the semantic `label` on any style of legs. Rails and stretchers are labeled as legs."""
    builder.set_label(label)
    half_thickness = builder.sample_uniform(0.005, 0.025) + is_padded * builder.sample_uniform(0, 0.03)
    radius = builder.sample_uniform(0.009, 0.03)
    add_legs = builder.sample_choice(
        add_four_legs,
        add_four_legs,
        add_four_legs,
        add_four_legs,
        add_pedestal,
        add_radial_legs,
        add_trestles,
        add_trestles,
    )
    if builder.sample_bernoulli(0.7 if add_legs in (add_pedestal, add_radial_legs) else 0.05):
        builder.add_disc(Y * (height + half_thickness), Y, max(half_width, half_depth), half_thickness)
    elif add_legs in (add_four_legs, add_trestles) and builder.sample_bernoulli(0.25):
        add_slats(
            builder,
            np.array([-half_width, height + 0.005, 0]),
            np.array([half_width, height + 0.005, 0]),
            Z * 2 * half_depth,
        )
        builder.add_board((half_width * 0.85, height - radius, 0), (radius, radius, half_depth), MIRROR_X)
    else:
        builder.add_board(Y * (height + half_thickness), (half_width, half_thickness, half_depth), is_padded=is_padded)
    inset = radius + builder.sample_uniform_or_zero(0.7, 0, 0.25 * min(half_width, half_depth))
    builder.set_label("leg")
    add_legs(builder, half_width - inset, half_depth - inset, height, radius)


def build_table(builder: ProgramBuilder) -> None:
    """Build a table or a desk."""
    half_width = builder.sample_uniform(0.3, 0.5)
    half_depth = builder.sample_uniform(0.18, 0.45)
    height = builder.sample_uniform(0.2, 0.8)
    add_platform(builder, "top", half_width, half_depth, height, is_padded=False)
    if builder.sample_bernoulli(0.2):
        add_drawers(
            builder,
            np.array([half_width * 0.55, height * 0.75, 0]),
            np.array([half_width * 0.3, height * 0.25, half_depth * 0.85]),
            builder.sample_choice(IDENTITY_POSES, MIRROR_X),
        )


def build_chair(builder: ProgramBuilder) -> None:
    """Build a chair or a bench, sometimes with arms."""
    half_width = builder.sample_choice(
        builder.sample_uniform(0.18, 0.28), builder.sample_uniform(0.18, 0.28), builder.sample_uniform(0.3, 0.7)
    )
    half_depth = builder.sample_uniform(0.18, 0.27)
    height = builder.sample_uniform(0.3, 0.55)
    add_platform(builder, "seat", half_width, half_depth, height, is_padded=builder.sample_bernoulli(0.4))
    radius = builder.sample_uniform(0.01, 0.024)
    post_bottom = np.array([half_width - radius, height, radius - half_depth])
    post_top = post_bottom + np.array(
        [
            builder.sample_uniform_or_zero(0.3, -0.03, 0.04),
            builder.sample_uniform(0.25, 0.6),
            -builder.sample_uniform_or_zero(0.8, 0, 0.12),
        ]
    )
    builder.set_label("back", min_height=height)
    style = builder.sample_integer(0, 5)
    if style == 0:
        builder.add_tube([post_bottom, post_top, post_top * (-1, 1, 1), post_bottom * (-1, 1, 1)], radius, side=Z)
    elif style < 3:  # the posts run on to the floor, as back legs
        builder.add_tube(
            [post_top, post_bottom, post_bottom * (1.02, 0, builder.sample_uniform(1, 1.4))], radius * 1.2, MIRROR_X
        )
    elif style < 5:
        builder.add_strut(post_bottom, post_top, radius, MIRROR_X)
    bottom, top = (
        post_bottom + (post_top - post_bottom) * fraction
        for fraction in (builder.sample_uniform_or_zero(0.6 * (style < 5), 0.1, 0.4), 0.95)
    )
    back_style = builder.sample_integer(0, 3) if style < 5 else 0
    if back_style == 0:
        radii = (half_width * builder.sample_uniform(0.85, 1), builder.sample_uniform(0.008, 0.045))
        builder.add_bar(
            bottom * (0, 1, 1),
            top * (0, 1, 1),
            radii,
            IDENTITY_POSES,
            builder.sample_choice("even", "padded"),
            X,
            Z * builder.sample_uniform_or_zero(0.5, -0.03, 0.03),
            6.0,
        )
    elif back_style == 1:
        middle = (bottom + top) / 2
        add_slats(builder, middle * (-1, 1, 1), middle, (top - bottom) * (0, 1, 1))
    else:
        add_slats(builder, bottom * (0, 1, 1), top * (0, 1, 1), X * half_width * builder.sample_uniform(1, 1.8))
        for rail in [top] * (style > 0) + [bottom] * bool(bottom[1] > height):
            builder.add_bar(
                rail * (-1, 1, 1),
                rail,
                (radius * builder.sample_uniform(0.6, 1), radius * builder.sample_uniform(1, 3)),
                side=Z,
                bend=Y * builder.sample_uniform_or_zero(0.3, 0, 0.03),
            )
    if builder.sample_bernoulli(0.4):
        builder.set_label("arm")
        arm_back = post_bottom + (post_top - post_bottom) * builder.sample_uniform(0.35, 0.6)
        arm_front = np.array([half_width, arm_back[1], half_depth * builder.sample_uniform(0.4, 0.9)])
        if builder.sample_bernoulli(0.5):
            builder.add_tube([arm_back, arm_front, (half_width - radius, height, arm_front[2])], radius, MIRROR_X)
        else:
            builder.add_bar(
                arm_back,
                arm_front + Z * 0.04,
                (radius * builder.sample_uniform(1, 2.2), radius * 0.8),
                MIRROR_X,
                builder.sample_choice("even", "padded"),
                X,
            )
            builder.add_strut(
                arm_front,
                (half_width - radius, height, arm_front[2]),
                radius * 0.8,
                compose_poses(
                    MIRROR_X, create_linear_array(builder.sample_choice(1, 1, 3), -Z * half_depth / 2.5, centered=False)
                ),
            )


def build_sofa(builder: ProgramBuilder) -> None:
    """Build a sofa with a row of cushions."""
    seat_count = builder.sample_integer(1, 4)
    half_depth = builder.sample_uniform(0.15, 0.25)
    base_half_height = builder.sample_uniform(0.03, 0.08)
    arm_half_width = builder.sample_uniform(0.015, 0.06)
    pitch = builder.sample_uniform(0.22, 0.34)
    cushion = builder.sample_uniform(0.025, 0.05)
    back_half_height = builder.sample_uniform(0.12, 0.2)
    is_padded = builder.sample_bernoulli(0.6)
    half_width = seat_count * pitch / 2
    builder.add_board(Y * base_half_height, (half_width, base_half_height, half_depth), is_padded=is_padded)
    builder.add_board(
        (0, back_half_height, -half_depth), (half_width, back_half_height, arm_half_width), is_padded=is_padded
    )
    builder.add_board(
        (half_width + arm_half_width * 0.8, back_half_height * 0.7, 0),
        (
            arm_half_width,
            back_half_height * builder.sample_uniform(0.6, 0.75),
            half_depth * builder.sample_uniform(1, 1.1),
        ),
        MIRROR_X,
        is_padded,
    )
    builder.add_board(
        (0, 2 * base_half_height + cushion * 0.8, 0.03),
        (pitch / 2, cushion, half_depth),
        create_linear_array(seat_count, X * pitch),
        is_padded=True,
    )
    if builder.sample_bernoulli(0.7):
        builder.add_board(
            (0, 2 * base_half_height + cushion + back_half_height * 0.6, arm_half_width + cushion * 0.7 - half_depth),
            (pitch / 2, back_half_height * 0.6, cushion),
            create_linear_array(seat_count, X * pitch),
            True,
        )
    builder.add_strut(
        (half_width - 0.02, 0.02, half_depth * 0.8),
        (half_width - 0.02, -builder.sample_uniform(0.015, 0.12), half_depth * 0.8),
        builder.sample_uniform(0.008, 0.03),
        MIRROR_XZ,
    )


def add_drawers(builder: ProgramBuilder, center: FloatArray, half_extents: FloatArray, poses: FloatArray) -> None:
    """Add a carcass with a grid of drawer fronts, each with a handle."""
    builder.add_board(center, half_extents, poses)
    column_count = builder.sample_integer(1, 3)
    row_count = builder.sample_integer(1, 5)
    half_cell = half_extents / (column_count, row_count, 1)
    grid = compose_poses(
        poses,
        compose_poses(
            create_linear_array(column_count, X * 2 * half_cell[0]),
            create_linear_array(row_count, Y * 2 * half_cell[1]),
        ),
    )
    front = center + Z * half_extents[2]
    thickness = builder.sample_uniform(0.003, 0.014)
    gap = builder.sample_uniform(0.008, 0.02)
    builder.add_board(front, np.maximum([half_cell[0] - gap, half_cell[1] - gap, thickness], 0.003), grid)
    half_handle = X * min(half_cell[0] * 0.5, 0.08)
    standoff = Z * (thickness + builder.sample_uniform(0.02, 0.04))
    if builder.sample_bernoulli(0.5):
        builder.add_ornament(front + Z * (thickness + 0.012), builder.sample_uniform(0.012, 0.025), grid)
    else:
        builder.add_tube(
            [front - half_handle, front - half_handle + standoff, front + half_handle + standoff, front + half_handle],
            0.007,
            grid,
            side=Y,
        )


def build_cabinet(builder: ProgramBuilder) -> None:
    """Build a chest of drawers or a bookcase."""
    half_width = builder.sample_uniform(0.15, 0.5)
    half_height = builder.sample_uniform(0.2, 0.5)
    half_depth = builder.sample_uniform(0.08, 0.25)
    thickness = builder.sample_uniform(0.004, 0.014)
    if builder.sample_bernoulli(0.5):
        add_drawers(builder, Y * half_height, np.array([half_width, half_height, half_depth]), IDENTITY_POSES)
    else:
        count = builder.sample_integer(2, 7)
        builder.add_board(
            Y * half_height,
            (half_width, thickness, half_depth * builder.sample_uniform(0.85, 1)),
            create_linear_array(count, Y * 2 * half_height * builder.sample_uniform(0.8, 0.98) / (count - 1)),
        )
        if builder.sample_bernoulli(0.35):
            builder.add_strut(
                (half_width, 0, half_depth), (half_width, 2 * half_height, half_depth), thickness * 2, MIRROR_XZ
            )
        else:
            builder.add_board(
                Y * half_height,
                (thickness, half_height, half_depth),
                create_linear_array(count := builder.sample_choice(2, 2, 3, 4), X * 2 * half_width / (count - 1)),
            )
        if builder.sample_bernoulli(0.4):
            builder.add_board((0, half_height, -half_depth), (half_width, half_height, thickness / 2))
    if builder.sample_bernoulli(0.5):
        builder.add_board(
            Y * (2 * half_height + thickness),
            (half_width + builder.sample_uniform(0, 0.03), thickness, half_depth + builder.sample_uniform(0, 0.03)),
        )
    if builder.sample_bernoulli(0.6):
        builder.add_strut(
            (half_width * 0.85, 0, half_depth * 0.75),
            (half_width * 0.85, -builder.sample_uniform(0.02, 0.2), half_depth * 0.75),
            builder.sample_uniform(0.01, 0.03),
            MIRROR_XZ,
        )


def build_railing(builder: ProgramBuilder) -> None:
    """Build a fence, or a bed from two of them with rails between."""
    half_width = builder.sample_uniform(0.15, 0.5)
    height = builder.sample_uniform(0.2, 0.7)
    radius = builder.sample_uniform(0.01, 0.028)
    is_bed = builder.sample_bernoulli(0.5)
    half_depth = is_bed * builder.sample_uniform(0.25, 0.5)
    end_poses = MIRROR_Z if is_bed else IDENTITY_POSES
    lower_rail = height * builder.sample_uniform(0.1, 0.4)
    upper_rail = height * builder.sample_uniform(0.8, 0.95)
    builder.add_strut(
        (half_width, 0, half_depth), (half_width, height, half_depth), radius, compose_poses(end_poses, MIRROR_X)
    )
    if builder.sample_bernoulli(0.3):
        builder.add_ornament(
            (half_width, height + radius, half_depth), radius * 1.6, compose_poses(end_poses, MIRROR_X)
        )
    if builder.sample_bernoulli(0.3):
        add_slats(
            builder,
            np.array([-half_width, height / 2, half_depth]),
            np.array([half_width, height / 2, half_depth]),
            Y * height * 0.9,
            end_poses,
        )
    else:
        builder.add_bar(
            (-half_width, lower_rail, half_depth),
            (half_width, lower_rail, half_depth),
            (radius * 0.8, radius * builder.sample_uniform(0.8, 2)),
            compose_poses(end_poses, create_linear_array(2, Y * (upper_rail - lower_rail), False)),
            side=Z,
        )
        overhang = builder.sample_uniform_or_zero(0.3, 0.02, 0.08)
        add_slats(
            builder,
            np.array([0, lower_rail - overhang, half_depth + radius * bool(overhang)]),
            np.array([0, upper_rail + overhang, half_depth + radius * bool(overhang)]),
            X * 1.8 * half_width,
            end_poses,
        )
    if is_bed:
        builder.add_board(
            (half_width, lower_rail, 0), (radius * 0.6, radius * builder.sample_uniform(1, 3), half_depth), MIRROR_X
        )
        if builder.sample_bernoulli(0.6):
            builder.add_board(Y * (lower_rail + 0.03), (half_width - radius, 0.04, half_depth - radius), is_padded=True)
        else:
            add_slats(
                builder,
                np.array([-half_width, lower_rail, 0]),
                np.array([half_width, lower_rail, 0]),
                Z * 1.8 * half_depth,
            )
