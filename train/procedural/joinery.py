"""Random joinery: boards that meet flush, where a border is only partly a crease."""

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
)


def add_frame(
    builder: ProgramBuilder,
    center: FloatArray,
    half_extents: FloatArray,
    stile: float,
    poses: FloatArray = IDENTITY_POSES,
) -> None:
    """Add two stiles of half width `stile` in the XY plane, and two flush or recessed rails between them."""
    half_width, half_height, thickness = half_extents
    builder.add_board(
        center + X * (half_width - stile),
        (stile, half_height, thickness),
        compose_poses(poses, create_linear_array(2, -X * 2 * (half_width - stile), centered=False)),
    )
    rails = compose_poses(poses, create_linear_array(2, -Y * 2 * (half_height - stile), centered=False))
    builder.add_board(
        center + Y * (half_height - stile),
        (half_width - 2 * stile, stile, thickness * (1 - builder.sample_uniform_or_zero(0.5, 0.1, 0.5))),
        rails,
    )


def build_window(builder: ProgramBuilder) -> None:
    """Build a window or a paneled door: sashes in a frame, with glazing bars."""
    half_width = builder.sample_uniform(0.2, 0.5)
    half_height = builder.sample_uniform(0.3, 0.5)
    stile = builder.sample_uniform(0.012, 0.035)
    thickness = builder.sample_uniform(0.015, 0.06)
    add_frame(builder, np.zeros(3), np.array([half_width, half_height, thickness]), stile)
    count = builder.sample_integer(1, 3)
    half_width = (half_width - 2 * stile) / count
    half_height = half_height - 2 * stile
    thickness = thickness * builder.sample_uniform(0.3, 0.7)
    stile = stile * builder.sample_uniform(0.5, 1)
    sashes = create_linear_array(count, X * 2 * half_width + Z * builder.sample_uniform_or_zero(0.3, 1, 2) * thickness)
    add_frame(
        builder,
        np.zeros(3),
        np.array([half_width - builder.sample_uniform_or_zero(0.5, 0.004, 0.008), half_height, thickness]),
        stile,
        sashes,
    )
    half_width = max(half_width - 2 * stile, 0.02)
    half_height = half_height - 2 * stile
    bar_radius = builder.sample_uniform(0.003, 0.012)
    column_count = builder.sample_integer(1, 3)
    row_count = builder.sample_integer(1, 5)
    if column_count > 1:
        builder.add_board(
            (0, 0, 0),
            (bar_radius, half_height, thickness * 0.7),
            compose_poses(sashes, create_linear_array(column_count - 1, X * 2 * half_width / column_count)),
        )
    if row_count > 1:
        builder.add_board(
            (0, 0, 0),
            (half_width, bar_radius, thickness * builder.sample_uniform(0.5, 0.7)),
            compose_poses(sashes, create_linear_array(row_count - 1, Y * 2 * half_height / row_count)),
        )
    if builder.sample_bernoulli(0.85):
        builder.add_board((0, 0, 0), (half_width, half_height, 0.001), sashes)
    if builder.sample_bernoulli(0.5):
        builder.add_ornament((half_width + stile, 0, thickness + 0.012), builder.sample_uniform(0.012, 0.025), sashes)


def build_crate(builder: ProgramBuilder) -> None:
    """Build a crate, a planter, a pallet or a bench: courses of planks, on posts or with a rim."""
    half_width = builder.sample_uniform(0.25, 0.5)
    half_depth = builder.sample_uniform(0.2, 0.5)
    thickness = builder.sample_uniform(0.003, 0.016)
    course_count = builder.sample_integer(1, 5)
    pitch = builder.sample_uniform(0.04, 0.12)
    plank_half_height = pitch / 2 - builder.sample_uniform_or_zero(0.8, 0.004, 0.014)
    stack = create_linear_array(course_count, Y * pitch, centered=False)
    top = pitch * (course_count - 0.5)
    builder.add_board(
        Z * half_depth,
        (half_width + builder.sample_uniform_or_zero(0.3, 0.02, 0.06), plank_half_height, thickness),
        compose_poses(stack, MIRROR_Z),
    )
    builder.add_board(
        X * (half_width - thickness),
        (thickness, plank_half_height, half_depth - thickness),
        compose_poses(stack, MIRROR_X),
    )
    if builder.sample_bernoulli(0.7):
        post_radius = builder.sample_uniform(0.008, 0.025)
        inset = builder.sample_choice(thickness + post_radius, thickness + post_radius, 0)
        foot = -pitch / 2 - builder.sample_uniform_or_zero(0.4, 0.03, 0.4)
        head = top + builder.sample_uniform_or_zero(0.3, 0.02, 0.1)
        builder.add_board(
            (half_width - inset, (foot + head) / 2, half_depth - inset),
            (post_radius, (head - foot) / 2, post_radius),
            MIRROR_XZ,
        )
    if builder.sample_bernoulli(0.4):
        rim = builder.sample_uniform(0.02, 0.06)
        builder.add_board((0, top + thickness, half_depth), (half_width + rim, thickness, rim), MIRROR_Z)
        builder.add_board(
            (half_width, top + thickness, 0),
            (rim, thickness, half_depth - rim - builder.sample_uniform_or_zero(0.5, 0.008, 0.016)),
            MIRROR_X,
        )
    elif builder.sample_bernoulli(0.7):
        count = builder.sample_integer(1, 9)
        level = builder.sample_choice(top + thickness, -pitch / 2)
        builder.add_board(
            Y * level,
            (half_width, thickness, half_depth / count - builder.sample_uniform(0.004, 0.014)),
            create_linear_array(count, Z * 2 * half_depth / count),
        )


def build_rack(builder: ProgramBuilder) -> None:
    """Build open shelving: uprights, with a shelf on beams at each level."""
    half_width = builder.sample_uniform(0.15, 0.4)
    half_height = 0.5
    half_depth = builder.sample_uniform(0.07, 0.2)
    post_radius = builder.sample_uniform(0.004, 0.018)
    count = builder.sample_integer(2, 6)
    beam_half_height = builder.sample_uniform(0.005, 0.02)
    levels = create_linear_array(count, Y * 2 * half_height * builder.sample_uniform(0.75, 0.97) / (count - 1))
    builder.add_board(
        (half_width, 0, half_depth), (post_radius * builder.sample_uniform(1, 2), half_height, post_radius), MIRROR_XZ
    )
    inset = builder.sample_uniform_or_zero(0.6, 0.5, 1.5) * post_radius
    if builder.sample_bernoulli(0.7):
        builder.add_board(
            Z * (half_depth - inset),
            (half_width - post_radius, beam_half_height, post_radius / 2),
            compose_poses(levels, MIRROR_Z),
        )
    if builder.sample_bernoulli(0.7):
        builder.add_board(
            X * (half_width - inset),
            (post_radius / 2, beam_half_height, half_depth - post_radius),
            compose_poses(levels, MIRROR_X),
        )
    board_count = builder.sample_choice(1, 1, builder.sample_integer(2, 5))
    half_extents = (
        half_width - inset,
        builder.sample_uniform(0.001, 0.008),
        (half_depth - inset) / board_count - 0.008 * (board_count > 1),
    )
    builder.add_board(
        Y * beam_half_height,
        half_extents,
        compose_poses(levels, create_linear_array(board_count, Z * 2 * (half_depth - inset) / board_count)),
    )
    if builder.sample_bernoulli(0.3):
        builder.add_bar(
            (-half_width, -half_height / 2, -half_depth - post_radius),
            (half_width, half_height / 2, -half_depth - post_radius),
            0.005,
            MIRROR_X,
        )


def build_ladder(builder: ProgramBuilder) -> None:
    """Build a step ladder, an easel or a flight of stairs."""
    half_width = builder.sample_uniform(0.1, 0.25)
    height = builder.sample_uniform(0.5, 1)
    lean = builder.sample_uniform(0.12, 0.4)
    radius = builder.sample_uniform(0.006, 0.014)
    count = builder.sample_integer(2, 8)
    flare = builder.sample_uniform_or_zero(0.35, 0.02, 0.06)
    section = (radius, radius * builder.sample_uniform(1, 3))
    sides = builder.sample_choice(IDENTITY_POSES, MIRROR_Z)
    builder.add_bar(
        (half_width + flare, 0, lean), (half_width, height, radius), section, compose_poses(sides, MIRROR_X), side=X
    )
    step = np.array([0, height, -lean]) / (count + builder.sample_uniform(0.2, 1))
    tread = (builder.sample_uniform(0.005, 0.014), builder.sample_uniform(0.012, 0.05))
    section_exponent = builder.sample_choice(6.0, 30.0)
    # Between rails that flare, no two treads are the same length.
    for index in range(count if flare else 1):
        position = Z * lean + step * (index + 1)
        half_tread = X * (half_width + flare * (1 - position[1] / height))
        builder.add_bar(
            position - half_tread,
            position + half_tread,
            tread,
            compose_poses(sides, create_linear_array(1 if flare else count, step, False)),
            side=Y,
            section_exponent=section_exponent,
        )
    if len(sides) == 1 and builder.sample_bernoulli(0.8):
        builder.add_bar(
            (half_width + 2 * radius, 0, -lean),
            (half_width + 2 * radius, height * builder.sample_uniform(0.7, 1), -radius),
            radius,
            MIRROR_X,
        )
        builder.add_strut(
            (-half_width - radius, 0.25 * height, -0.7 * lean),
            (half_width + radius, 0.25 * height, -0.7 * lean),
            radius * 0.8,
        )
    if builder.sample_bernoulli(0.6):
        builder.add_board(
            Y * height, (half_width + radius, builder.sample_uniform(0.005, 0.015), builder.sample_uniform(0.04, 0.09))
        )
    if builder.sample_bernoulli(0.5):
        builder.add_board(
            (half_width + flare, 0, lean), (radius * 1.3, 0.02, section[1] * 1.3), compose_poses(sides, MIRROR_X)
        )


def build_panel_cabinet(builder: ProgramBuilder) -> None:
    """Build a desk or a cupboard of panels, with inset or overlaid fronts."""
    half_width = builder.sample_uniform(0.25, 0.5)
    half_height = builder.sample_uniform(0.2, 0.45)
    half_depth = builder.sample_uniform(0.12, 0.28)
    thickness = builder.sample_uniform(0.003, 0.014)
    overhang = builder.sample_uniform_or_zero(0.6, 0.005, 0.04)
    builder.add_board(
        Y * (half_height + thickness), (half_width + thickness + overhang, thickness, half_depth + overhang)
    )
    builder.add_board(X * half_width, (thickness, half_height, half_depth), MIRROR_X)
    if builder.sample_bernoulli(0.7):
        back_half_height = half_height * builder.sample_choice(1, builder.sample_uniform(0.2, 0.7))
        builder.add_board(
            (0, half_height - back_half_height, -half_depth * builder.sample_choice(1, 0.7)),
            (half_width, back_half_height, thickness * 0.6),
        )
    bay_half_width = half_width * builder.sample_choice(1, builder.sample_uniform(0.25, 0.45))
    count = builder.sample_integer(1, 5)
    bays = builder.sample_choice(IDENTITY_POSES, MIRROR_X) if bay_half_width < half_width else IDENTITY_POSES
    if bay_half_width < half_width:
        builder.add_board(X * (half_width - 2 * bay_half_width), (thickness, half_height, half_depth), bays)
    pitch = 2 * half_height * builder.sample_uniform(0.6, 1) / count
    center = np.array([half_width - bay_half_width, half_height - pitch / 2, 0])
    levels = compose_poses(bays, create_linear_array(count, -Y * pitch, centered=False))
    if builder.sample_bernoulli(0.4):
        builder.add_board(
            center - Y * pitch * 0.48,
            (
                bay_half_width - thickness,
                thickness,
                half_depth * builder.sample_choice(1, builder.sample_uniform(0.8, 1)),
            ),
            levels,
        )
        return
    gap = builder.sample_uniform(0.006, 0.014)
    front_offset = half_depth + builder.sample_choice(thickness, 2 * thickness, -thickness)
    builder.add_board(center, (bay_half_width - thickness, pitch / 2, half_depth - 0.015), levels)
    builder.add_board(
        center + Z * front_offset,
        (bay_half_width - builder.sample_choice(0, thickness + gap), pitch / 2 - gap, thickness),
        levels,
    )
    builder.add_ornament(center + Z * (front_offset + thickness + 0.01), builder.sample_uniform(0.01, 0.025), levels)
