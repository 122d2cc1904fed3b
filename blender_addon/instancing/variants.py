"""Grouping of a part's instances by appearance, so that as many as possible use one mesh."""

from dataclasses import dataclass, field, replace
from enum import IntEnum, auto

import numpy as np

from progrip_core.geometry.arrays import FloatArray, compute_norms, normalize_vectors

from ..bpy_utils.attribute_transfer import SHARPNESS_ATTRIBUTES
from ..bpy_utils.mesh_arrays import COLOR_DATA_TYPES, ActiveLayerNames, AttributeLayer, MeshArrays
from ..options import UvMode
from ..storage.schema import CAP_ATTRIBUTE_NAME
from .config import InstancingConfig
from .override_nodes import NORMAL_OVERRIDE_NAME, AttributeOverride, is_overridable


class CorrespondenceType(IntEnum):
    """How closely an instance coincides with the source, which determines the tolerance on its attributes."""

    CORNERS = auto()  # Its corners are source corners.
    SURFACE = auto()  # It lies on the source surface, with a different tessellation.
    NEARBY = auto()  # It only approximates the source, so differences in normals are mostly noise.


@dataclass
class MeshVariant:
    """One mesh of a part, with the overrides of the instances that use it. Override 0 is empty."""

    arrays: MeshArrays
    overrides: list[AttributeOverride] = field(default_factory=lambda: [{}])
    override_indices: dict[int, int] = field(default_factory=dict)  # By the hash of the override.

    def try_add_instance(
        self,
        instance: MeshArrays,
        uv_mode: UvMode,
        correspondence_type: CorrespondenceType,
        config: InstancingConfig,
    ) -> int | None:
        """Add an instance and return its override index, or return None if it needs another mesh."""
        if not _are_layers_compatible(self.arrays, instance):
            return None
        override = _compute_override(self.arrays, instance, correspondence_type, config)
        if uv_mode == "share":
            override = {name: layer for name, layer in override.items() if not layer.is_uv_or_color}
        if not override:
            self._add_missing_layers(instance, override)
            return 0
        if uv_mode == "separate" or not all(is_overridable(name, layer) for name, layer in override.items()):
            return None
        key = _hash_layers(override, config)
        if key not in self.override_indices:
            if len(self.overrides) == config.max_overrides_per_mesh:
                return None
            self.override_indices[key] = len(self.overrides)
            self.overrides.append(override)
        self._add_missing_layers(instance, override)
        return self.override_indices[key]

    def _add_missing_layers(self, instance: MeshArrays, override: AttributeOverride) -> None:
        """Add the layers that only the instance has, with default values where other instances would show them."""
        missing = {
            name: _create_default_layer(layer) if name in override or name in SHARPNESS_ATTRIBUTES else layer
            for name, layer in instance.layers.items()
            if name not in self.arrays.layers
        }
        if missing:
            name_pairs = zip(self.arrays.active_layer_names, instance.active_layer_names, strict=True)
            names = ActiveLayerNames(*(current or fallback for current, fallback in name_pairs))
            self.arrays = replace(self.arrays, layers=self.arrays.layers | missing, active_layer_names=names)


class MeshVariantSet:
    """The meshes that the instances of one part need."""

    def __init__(self, uv_mode: UvMode, config: InstancingConfig) -> None:
        """Start with no variants."""
        self.variants: list[MeshVariant] = []
        self._uv_mode: UvMode = uv_mode
        self._config = config
        self._indices_by_hash: dict[int, int] = {}

    def add_instance(self, instance: MeshArrays, correspondence_type: CorrespondenceType) -> tuple[int, int]:
        """Assign an instance to a variant, which is created if none fits.

        Args:
            instance: The part's mesh with the attributes of this instance.
            correspondence_type: How closely the instance coincides with the source.

        Returns:
            The variant index, and the override index within that variant.
        """
        config = self._config
        variant_count = len(self.variants)
        candidates = list(range(min(variant_count, config.candidate_variant_count)))
        if variant_count > config.candidate_variant_count:  # Also try one with equal layers, or else the newest.
            candidates.append(self._indices_by_hash.get(_hash_layers(instance.layers, config), variant_count - 1))
        for variant_index in candidates:
            variant = self.variants[variant_index]
            override_index = variant.try_add_instance(instance, self._uv_mode, correspondence_type, config)
            if override_index is not None:
                return variant_index, override_index
        self.variants.append(MeshVariant(instance))
        self._indices_by_hash[_hash_layers(instance.layers, config)] = variant_count
        return variant_count, 0


def _are_layers_compatible(first: MeshArrays, second: MeshArrays) -> bool:
    """Return whether one mesh can store the layers of both and render with the same ones."""
    render_name_pairs = [
        (first.active_layer_names.render_uv, second.active_layer_names.render_uv),
        (first.active_layer_names.render_color, second.active_layer_names.render_color),
    ]
    if any(first_name and second_name and first_name != second_name for first_name, second_name in render_name_pairs):
        return False
    layer_pairs = [(layer, second.layers[name]) for name, layer in first.layers.items() if name in second.layers]
    return all((left.domain, left.data_type) == (right.domain, right.data_type) for left, right in layer_pairs)


def _compute_override(
    base: MeshArrays,
    instance: MeshArrays,
    correspondence_type: CorrespondenceType,
    config: InstancingConfig,
) -> AttributeOverride:
    """Return the layers, normals included, in which the instance differs from the base mesh."""
    is_sampled = correspondence_type is not CorrespondenceType.CORNERS
    # Custom normals are encoded relative to the sharp edges, so only one of the two may be overridden.
    compares_sharpness = base.has_automatic_normals and instance.has_automatic_normals and not is_sampled
    override = {}
    for name, template in (base.layers | instance.layers).items():
        if (name in SHARPNESS_ATTRIBUTES and not compares_sharpness) or (is_sampled and template.domain == "EDGE"):
            continue
        if is_sampled and name == CAP_ATTRIBUTE_NAME:  # It describes the mesh's faces, and not their appearance.
            continue
        base_layer = base.layers.get(name) or _create_default_layer(template)
        instance_layer = instance.layers.get(name) or _create_default_layer(template)
        if _do_layers_differ(base_layer, instance_layer, is_sampled, config):
            override[name] = instance_layer
    compares_normals = correspondence_type is not CorrespondenceType.NEARBY
    if compares_normals and override.keys().isdisjoint(SHARPNESS_ATTRIBUTES):
        override |= _compute_normal_override(base, instance, config)
    return override


def _compute_normal_override(base: MeshArrays, instance: MeshArrays, config: InstancingConfig) -> AttributeOverride:
    """Return the offsets (C, 3) from the base's normals to the instance's, if they differ visibly."""
    if base.normals is None and instance.normals is None:
        return {}
    base_normals = _compute_corner_normals(base)
    normals = _compute_corner_normals(instance)
    face_sizes = base.mesh.face_sizes
    cosines = np.einsum("cd,cd->c", base_normals, normals)
    corner_areas = np.repeat(compute_norms(base.face_area_vectors) / face_sizes, face_sizes)
    differing_area = corner_areas[cosines < np.cos(config.normal_angle_tolerance)].sum()
    if not differing_area > config.max_differing_normal_area * corner_areas.sum():
        return {}
    return {NORMAL_OVERRIDE_NAME: AttributeLayer("CORNER", "FLOAT_VECTOR", normals - base_normals)}


def _do_layers_differ(
    first: AttributeLayer, second: AttributeLayer, is_sampled: bool, config: InstancingConfig
) -> bool:
    if not is_sampled:
        tolerance = config.attribute_tolerance
    elif first.data_type in COLOR_DATA_TYPES:
        tolerance = config.sampled_color_tolerance
    else:
        tolerance = config.sampled_attribute_tolerance
    is_float = first.values.dtype.kind == "f"
    differs = np.abs(first.values - second.values) > tolerance if is_float else first.values != second.values
    return bool(differs.any(1).mean() > config.max_sampled_outlier_fraction if is_sampled else differs.any())


def _compute_corner_normals(arrays: MeshArrays) -> FloatArray:
    if arrays.normals is not None:
        return arrays.normals
    return np.repeat(normalize_vectors(arrays.face_area_vectors), arrays.mesh.face_sizes, axis=0)


def _create_default_layer(template: AttributeLayer) -> AttributeLayer:
    """Return the values that a mesh without this layer renders with: white for colors, zero otherwise."""
    is_color = template.data_type in COLOR_DATA_TYPES
    return template._replace(values=np.ones_like(template.values) if is_color else np.zeros_like(template.values))


def _hash_layers(layers: dict[str, AttributeLayer], config: InstancingConfig) -> int:
    def quantize_values(name: str, values: np.ndarray) -> bytes:
        if values.dtype.kind != "f":
            return values.tobytes()
        decimals = config.normal_override_decimals if name == NORMAL_OVERRIDE_NAME else config.override_decimals
        return (values.round(decimals) + 0).tobytes()  # The addition converts -0.0 to 0.0.

    return hash(tuple((name, quantize_values(name, layer.values)) for name, layer in sorted(layers.items())))
