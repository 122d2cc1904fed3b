"""The functions that the add-on can run in the worker process."""

from enum import StrEnum


class Task(StrEnum):
    """A worker task. Each value is the function's import path relative to `progrip_core`."""

    INFER_PARTS = "pipeline.inference:infer_parts"
    FIND_SELECTION_INSTANCES = "pipeline.corrections:find_selection_instances"
    FIND_NEAREST_FACES = "pipeline.corrections:find_nearest_faces"
    FIT_INSTANCE_POSES = "pipeline.corrections:fit_instance_poses"
    COMPUTE_INSTANCE_ERRORS = "pipeline.corrections:compute_instance_errors"
    COMPUTE_SOURCE_CORRESPONDENCES = "pipeline.corrections:compute_source_correspondences"
    COMPUTE_INSTANCE_ATLASES = "texturing.atlas:compute_instance_atlases"
    COMPUTE_SURFACE_DISTANCES = "pipeline.corrections:compute_surface_distances"
    MATCH_SURFACES = "pipeline.corrections:match_surfaces"
    PREPARE_PICKING = "pipeline.picking:prepare_picking"
    COMPUTE_HOVER_MASK = "pipeline.picking:compute_hover_mask"
    CUT_PICKED_PART = "pipeline.picking:cut_picked_part"
    CARVE_FACE_SETS = "pipeline.face_sets:carve_face_sets"
    TRANSFER_FACE_MASK = "pipeline.face_sets:transfer_face_mask"
    FIND_NEAREST_FACE_SETS = "pipeline.face_sets:find_nearest_face_sets"
    CLOSE_FACE_SETS = "pipeline.solids:close_face_sets"
    COMPUTE_SOLID_UNION = "pipeline.solids:compute_solid_union"
    MESH_PARTS = "implicit.meshing:mesh_parts"
    INTERPOLATE_LATENTS = "implicit.latents:interpolate_latents"
    FIT_MESH_PROGRAM = "languages.conversion:fit_mesh_program"
    FIT_IMAGE_PROGRAM = "languages.conversion:fit_image_program"
    RUN_DIAGNOSTICS = "worker.diagnostics:run_diagnostics"
    LOAD_LIBRARIES_AND_WEIGHTS = "worker.warm_up:load_libraries_and_weights"
