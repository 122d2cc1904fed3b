"""Blender materials that represent USD bindings during inference, and USD materials for the images that it bakes."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import bpy

from ...bpy_utils.compat import enable_shader_nodes
from ...storage.schema import BAKED_PROPERTY
from ..images import get_image_extension
from .openusd import Sdf, Usd, UsdShade
from .primvars import format_layer_name
from .specs import define_prim, write_attribute

BINDING_PROPERTY = "usd_binding"  # On a Blender material and its baked copies: the index of its binding.
PRINCIPLED_INPUTS = {
    "diffuseColor": "Base Color",
    "emissiveColor": "Emission Color",
    "metallic": "Metallic",
    "opacity": "Alpha",
    "roughness": "Roughness",
}
EXTENSIONS = {"black": "CLIP", "clamp": "EXTEND", "mirror": "MIRROR"}  # By wrap mode; the default is REPEAT.
MIN_COLOR_DEPTH = 24  # Bits per pixel. USD reads an image with fewer as raw data, and one with more as sRGB.


class UvTexture(NamedTuple):
    """A UsdUVTexture whose coordinates are a primvar, with an optional UsdTransform2d."""

    shader: Any
    reader: Any  # The UsdPrimvarReader shader.
    transform: Any
    surface_input: str  # The name of an input that it feeds.

    @property
    def uv_name(self) -> str:
        """The name of the primvar's attribute."""
        return f"primvars:{_get_input_value(self.reader, 'varname')}"


class MaterialTable:
    """Creates one Blender material for each distinct binding, and converts baked copies back to USD."""

    def __init__(self, scratch_directory: Path) -> None:
        """Write baked images to `scratch_directory`."""
        self._scratch_directory = scratch_directory
        self._materials: dict[object, Any] = {}
        self._textures: list[list[UvTexture]] = []  # By binding index.
        self._usd_materials: list[Any] = []

    def get_material(self, prim: Any, used_indices: set[int], may_bake: bool) -> Any:
        """Return the material of a mesh or subset prim. Its binding index is none of `used_indices`."""
        material, relationship = UsdShade.MaterialBindingAPI(prim).ComputeBoundMaterial()
        may_bake = may_bake and bool(material) and _is_binding_replaceable(prim, material, relationship)
        # The occurrences of a material in the instances of one prototype are the same material.
        targets = str(relationship.GetTargets()) if relationship else ""
        identity = str(material.GetPrim().GetPrimStack()) if material else targets
        ordinal = 0
        while (key := (identity, may_bake, ordinal)) in self._materials:
            if self._materials[key][BINDING_PROPERTY] not in used_indices:
                return self._materials[key]
            ordinal += 1
        textures = _find_uv_textures(material) if may_bake else []
        self._materials[key] = _create_material(material.GetPrim().GetName() if material else "Material", textures)
        self._materials[key][BINDING_PROPERTY] = len(self._textures)
        self._materials[key].pass_index = len(self._textures)  # Baking merges materials that look equal to Blender.
        self._textures.append(textures)
        self._usd_materials.append(material)
        return self._materials[key]

    def get_uv_names(self, material: Any) -> list[str]:
        """Return the primvar attribute that each texture of a material reads."""
        return [texture.uv_name for texture in self._textures[material[BINDING_PROPERTY]]]

    def write_baked_material(self, material: Any, parent_spec: Any, name: str) -> Any:
        """Define a copy of the USD material with the baked images of `material`, and return its path."""
        index = material[BINDING_PROPERTY]
        source_prim = self._usd_materials[index].GetPrim()
        path = parent_spec.path.AppendChild(name).StripAllVariantSelections()
        specs = _flatten_material(source_prim, parent_spec, path)
        for texture_index, image in get_baked_images(material).items():
            texture = self._textures[index][texture_index]
            spec = specs[texture.shader.GetPath()]
            image_path = self._scratch_directory / str(image.session_uid) / f"baked{get_image_extension(image)}"
            image_path.parent.mkdir(exist_ok=True)
            image_path.write_bytes(image.packed_file.data)
            write_attribute(spec, "inputs:file", Sdf.ValueTypeNames.Asset, Sdf.AssetPath(str(image_path)))
            tokens = {"wrapS": "clamp", "wrapT": "clamp"}
            is_automatic = _get_input_value(texture.shader, "sourceColorSpace") in (None, "auto")
            if is_automatic and _load_image(texture).depth < MIN_COLOR_DEPTH:
                tokens["sourceColorSpace"] = "raw"
            for input_name, token in tokens.items():
                write_attribute(spec, f"inputs:{input_name}", Sdf.ValueTypeNames.Token, token)
            for input_name in ("file", *tokens):
                spec.attributes[f"inputs:{input_name}"].connectionPathList.ClearEdits()
            reader_path = texture.reader.GetPath().ReplacePrefix(source_prim.GetPath(), path)
            spec.attributes["inputs:st"].connectionPathList.explicitItems = [
                reader_path.AppendProperty("outputs:result")
            ]
        return path


def get_baked_images(material: Any) -> dict[int, Any]:
    """Return the baked images of a material by texture index."""
    nodes = (node for node in material.node_tree.nodes if node.type == "TEX_IMAGE")
    return {int(node.label): node.image for node in nodes if node.image.get(BAKED_PROPERTY)}


def has_unbakeable_textures(prim: Any) -> bool:
    """Return whether a material of a mesh or subset prim reads a file that baking cannot replace."""
    binding_api = UsdShade.MaterialBindingAPI(prim)
    for purpose in ("preview", "full"):
        material, relationship = binding_api.ComputeBoundMaterial(purpose)
        prims = Usd.PrimRange(material.GetPrim(), Usd.TraverseInstanceProxies()) if material else ()
        type_names = (attribute.GetTypeName() for child in prims for attribute in child.GetAuthoredAttributes())
        if Sdf.ValueTypeNames.Asset in type_names and not (
            _is_binding_replaceable(prim, material, relationship) and _find_uv_textures(material)
        ):
            return True
    return False


def _is_binding_replaceable(prim: Any, material: Any, relationship: Any) -> bool:
    """Return whether a part can bind a copy of `material` without disabling a variant or a stronger binding."""
    binding_api = UsdShade.MaterialBindingAPI(prim)
    purpose_paths = {binding_api.ComputeBoundMaterial(purpose)[0].GetPath() for purpose in ("preview", "full")}
    ancestor_paths = (*prim.GetPath().GetPrefixes(), *material.GetPath().GetPrefixes())
    return (
        purpose_paths == {material.GetPath()}
        and binding_api.GetMaterialBindingStrength(relationship) == "weakerThanDescendants"
        and not any(prim.GetStage().GetPrimAtPath(path).HasVariantSets() for path in ancestor_paths)
    )


def _get_input_value(shader: Any, name: str) -> Any:
    shader_input = shader.GetInput(name)
    attributes = shader_input.GetValueProducingAttributes() if shader_input else []
    return attributes[0].Get() if attributes else None


def _get_input_shader(shader_input: Any, shader_id: str) -> Any:
    """Return the shader that feeds an input if it has this `shader_id`, or else None."""
    outputs = shader_input.GetValueProducingAttributes(True) if shader_input else []
    shader = UsdShade.Shader(outputs[0].GetPrim()) if outputs else None
    return shader if shader and shader.GetShaderId() == shader_id else None


def _find_uv_textures(material: Any) -> list[UvTexture]:
    """Return the textures of a self-contained, static UsdPreviewSurface network, and none for any other network."""
    prims = list(Usd.PrimRange(material.GetPrim(), Usd.TraverseInstanceProxies()))
    shaders = [UsdShade.Shader(prim) for prim in prims if prim.IsA(UsdShade.Shader)]
    attributes = [attribute for prim in prims for attribute in prim.GetAuthoredAttributes()]
    connections = (path for attribute in attributes for path in attribute.GetConnections())
    if (
        not all((shader.GetShaderId() or "").startswith("Usd") for shader in shaders)
        or not all(path.HasPrefix(material.GetPath()) for path in connections)
        or any(attribute.GetNumTimeSamples() for attribute in attributes)
    ):
        return []
    surface_inputs = {
        texture.GetPath(): shader_input.GetBaseName()
        for shader in shaders
        for shader_input in shader.GetInputs()
        if (texture := _get_input_shader(shader_input, "UsdUVTexture"))
    }
    textures = []
    for shader in (shader for shader in shaders if shader.GetPath() in surface_inputs):
        transform = _get_input_shader(shader.GetInput("st"), "UsdTransform2d")
        uv_input = transform.GetInput("in") if transform else shader.GetInput("st")
        reader = _get_input_shader(uv_input, "UsdPrimvarReader_float2")
        asset = _get_input_value(shader, "file")
        if not (reader and isinstance(asset, Sdf.AssetPath) and Path(asset.resolvedPath).is_file()):
            return []
        textures.append(UvTexture(shader, reader, transform, surface_inputs[shader.GetPath()]))
    return textures


def _load_image(texture: UvTexture) -> Any:
    images: Any = bpy.data.images
    return images.load(_get_input_value(texture.shader, "file").resolvedPath, check_existing=True)


def _create_material(name: str, textures: list[UvTexture]) -> Any:
    """Create a material with the nodes that baking reads. Each image node's label is its texture index."""
    material = bpy.data.materials.new(name)
    tree = enable_shader_nodes(material)
    for index, texture in enumerate(textures):
        uv_map = tree.nodes.new("ShaderNodeUVMap")
        uv_map.uv_map = format_layer_name(texture.uv_name)
        mapping = tree.nodes.new("ShaderNodeMapping")
        if transform := texture.transform:
            mapping.inputs["Location"].default_value[:2] = _get_input_value(transform, "translation") or (0, 0)
            mapping.inputs["Rotation"].default_value[2] = math.radians(_get_input_value(transform, "rotation") or 0)
            mapping.inputs["Scale"].default_value[:2] = _get_input_value(transform, "scale") or (1, 1)
        node = tree.nodes.new("ShaderNodeTexImage")
        node.label = str(index)
        node.image = _load_image(texture)
        node.image.colorspace_settings.is_data = True  # The stored values are resampled without conversion.
        node.extension = EXTENSIONS.get(_get_input_value(texture.shader, "wrapS"), "REPEAT")
        if texture.surface_input == "normal":
            consumer = tree.nodes.new("ShaderNodeNormalMap").inputs["Color"]
        else:
            input_name = PRINCIPLED_INPUTS.get(texture.surface_input, "Coat Weight")
            consumer = tree.nodes.new("ShaderNodeBsdfPrincipled").inputs[input_name]
        tree.links.new(uv_map.outputs["UV"], mapping.inputs["Vector"])
        tree.links.new(mapping.outputs["Vector"], node.inputs["Vector"])
        tree.links.new(node.outputs["Color"], consumer)
    return material


def _flatten_material(material_prim: Any, parent_spec: Any, path: Any) -> dict[Any, Any]:
    """Copy a composed material to `path` under `parent_spec`. Return the new prim specs by their source paths."""
    source_path = material_prim.GetPath()
    specs = {source_path.GetParentPath(): parent_spec}
    for prim in Usd.PrimRange(material_prim, Usd.TraverseInstanceProxies()):
        name = path.name if prim == material_prim else prim.GetName()
        spec = define_prim(specs[prim.GetPath().GetParentPath()], name, prim.GetTypeName())
        specs[prim.GetPath()] = spec
        for attribute in prim.GetAuthoredAttributes():
            copy = Sdf.AttributeSpec(spec, attribute.GetName(), attribute.GetTypeName(), attribute.GetVariability())
            value = attribute.Get()
            if value is not None:
                is_resolved = isinstance(value, Sdf.AssetPath) and value.resolvedPath
                copy.default = Sdf.AssetPath(value.resolvedPath) if is_resolved else value
            if connections := attribute.GetConnections():
                copy.connectionPathList.explicitItems = [item.ReplacePrefix(source_path, path) for item in connections]
    return specs
