"""The inventory of a 3MF file."""

from pathlib import Path

from ..inventory import Feature, Inventory
from ..three_mf import library
from ..three_mf.material_reader import get_texture_name
from ..three_mf.metadata import read_metadata


def read_three_mf_inventory(path: Path) -> Inventory:
    """List the features in a 3MF file."""
    model, _ = library.read_model(path)
    inventory = Inventory()
    inventory.add_names(Feature.CUSTOM_PROPERTY, read_metadata(model.GetMetaDataGroup())[0])
    inventory.add_names(Feature.CUSTOM_PROPERTY, [library.BUILD_ITEM_PROPERTY, library.OBJECT_TYPE_PROPERTY])
    for resource in library.iterate_items(model.GetObjects()):
        inventory.add_names(Feature.OBJECT, [resource.GetName()])
        inventory.add_names(Feature.GEOMETRY, [resource.GetName()])
        inventory.add_names(Feature.CUSTOM_PROPERTY, read_metadata(resource.GetMetaDataGroup())[0])
        inventory.add_names(Feature.CUSTOM_PROPERTY, [library.PART_NUMBER_PROPERTY] if resource.GetPartNumber() else [])
    for group in library.iterate_items(model.GetBaseMaterialGroups()):
        inventory.add_names(Feature.MATERIAL, map(group.GetName, group.GetAllPropertyIDs()))
    for texture in library.iterate_items(model.GetTexture2Ds()):
        name = get_texture_name(texture)
        inventory.add_names(Feature.TEXTURE, [name.name])
        inventory.add_names(Feature.MATERIAL, [name.stem])  # the name that an import gives its material
        inventory.unnamed_features.add(Feature.UV_MAP)
    if model.GetColorGroups().Count():
        inventory.add_names(Feature.MATERIAL, [library.VERTEX_COLOR_MATERIAL_NAME])
        inventory.unnamed_features.add(Feature.COLOR_ATTRIBUTE)
    return inventory
