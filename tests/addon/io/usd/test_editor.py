"""A stage is compared with its conversion: the surface renders the same, and all other specs are equal."""

import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import bpy
import numpy as np
import pytest
from PIL import Image

from progrip_blender.extraction.reader import read_snapshot
from progrip_blender.io.georeference import get_scene_origin
from progrip_blender.io.usd.editor import UsdEditor
from progrip_blender.io.usd.openusd import Usd, UsdGeom, UsdShade
from progrip_core import program_file
from progrip_core.errors import ProgripError
from progrip_core.pipeline.inference import infer
from progrip_core.program import Part
from progrip_core.settings import Settings
from tests.fixtures import batch_samples as samples
from tests.fixtures.atlases import create_pixel_atlas
from tests.fixtures.scene_models import read_visible_corners
from tests.fixtures.usd_stages import (
    VERTICES,
    assert_same_surface,
    convert_stage,
    count_stored_meshes,
    describe_layer,
    format_array,
    format_material,
    format_mesh,
    format_primvar,
    list_prims,
    write_layer,
)

pytestmark = pytest.mark.usefixtures("scene")
BINDING_API = 'prepend apiSchemas = ["MaterialBindingAPI"]'
MATERIALS = 'def Material "Red" {\n}\ndef Material "Blue" {\n}\n'
NOISE_MATERIAL = 'def Material "Marble" {\ndef Shader "Noise" {\nuniform token info:id = "ND_noise3d_float"\n}\n}'
EXPLICIT_COLLECTION = """def "Set" (prepend apiSchemas = ["CollectionAPI:props"]) {
    uniform token collection:props:expansionRule = "explicitOnly"
    rel collection:props:includes = </Wedges>
}"""
UNDEFINED_PROTOTYPE = """def PointInstancer "Forest" {
    rel prototypes = </Forest/Prototypes/Tree>
    over "Prototypes" {
        def "Tree" (references = </Wedges>) {
        }
    }
}"""
RANDOM = np.random.default_rng(0)


def format_subset(name, faces, family="materialBind", body=""):
    return f"""def GeomSubset "{name}" ({BINDING_API}) {{
        uniform token familyName = "{family}"
        int[] indices = {faces}
        {body}
    }}
    """


def format_instance(name, x, target="</Prototype>"):
    return f"""def Xform "{name}" (instanceable = true\nreferences = {target}) {{
        double3 xformOp:translate = ({x}, 20, 0)
        uniform token[] xformOpOrder = ["xformOp:translate"]
    }}
    """


def convert_prims(directory, *prims, **options):
    return convert_stage(write_layer(directory / "in/a.usda", *prims), directory / "out/a.usd", **options)


def get_reasons(notes):
    return [note for note in notes if note.startswith("Left unchanged")]


def test_editor_production_stage_changes_only_converted_meshes(tmp_path):
    table = format_mesh(
        "Table",
        metadata=f'{BINDING_API}\nkind = "component"\ncustomData = {{string owner = "props"}}',
        body="""uniform bool doubleSided = 1
        uniform token purpose = "render"
        token visibility.timeSamples = {1: "inherited", 400: "invisible"}
        custom string studio:asset = "table"
        rel material:binding = </Red>
        color3f[] primvars:displayColor = [(0, 1, 0)]
        double3 xformOp:translate.timeSamples = {1: (0, 0, 0), 333.5: (7, 0, 50)}
        float3 xformOp:scale = (1, 2, 3)
        uniform token[] xformOpOrder = ["xformOp:translate", "xformOp:scale"]
        def Camera "Child" {
        }""",
    )
    others = f"""def StudioGadget "Unknown" (studioTag = 3) {{
        rel target = </World/Table>
    }}
    def PointInstancer "Forest" {{
        point3f[] positions = [(3, 0, 0), (6, 0, 0)]
        int[] protoIndices = [0, 0]
        rel prototypes = </Forest/Tree>
        {format_mesh("Tree", offset=100)}
    }}
    def Xform "Shelf" (variants = {{string detail = "high"}}\nprepend variantSets = "detail") {{
        variantSet "detail" = {{
            "high" {{ {format_mesh("Board", offset=200)} }}
            "low" {{ {format_mesh("Board", offset=200, wedge_count=1)} }}
        }}
    }}
    {format_mesh("Proxy", 'uniform token purpose = "proxy"', offset=300)}
    """
    world = f"""def Xform "World" (variants = {{string paint = "red"}}\nprepend variantSets = "paint") {{
        {table}
        variantSet "paint" = {{
            "red" {{
            }}
            "blue" ({BINDING_API}) {{
                rel material:binding = </Blue> (bindMaterialAs = "strongerThanDescendants")
            }}
        }}
    }}"""
    prototype = f'class Xform "Prototype" {{\n{format_mesh("Shape", scheme="catmullClark")}}}'
    instances = [format_instance("ChairLeft", 30), format_instance("ChairRight", 60)]
    before, after, notes = convert_prims(tmp_path, MATERIALS, world, others, prototype, *instances)

    expected = describe_layer(before.GetRootLayer())
    actual = describe_layer(after.GetRootLayer())
    converted_paths = ("/World/Table", "/Prototype/Shape", "/Shelf{detail=high}Board")
    for path in converted_paths:
        expected[path]["typeName"] = "Xform"
        for name in ("points", "faceVertexCounts", "faceVertexIndices", "subdivisionScheme", "doubleSided"):
            expected.pop(f"{path}.{name}", None)
    assert {path: actual.get(path) for path in expected} == expected
    new_prefixes = (*(f"{path}/" for path in converted_paths), "/ProGRIP_")
    assert all(path.startswith(new_prefixes) for path in actual.keys() - expected.keys())
    assert count_stored_meshes(after) == 4  # The part, Tree, Proxy and the unselected Board.
    assert [reason.split('"')[1] for reason in get_reasons(notes)] == ["/Forest/Tree", "/Proxy"]
    for time in (1, 100.25, 400):
        assert_same_surface(before, after, time)
    for stage in (before, after):
        stage.SetEditTarget(stage.GetSessionLayer())
        stage.GetPrimAtPath("/World").GetVariantSet("paint").SetVariantSelection("blue")
        stage.GetPrimAtPath("/Shelf").GetVariantSet("detail").SetVariantSelection("low")
    assert_same_surface(before, after)


@pytest.mark.parametrize("orientation", ["rightHanded", "leftHanded"])
@pytest.mark.parametrize("options", [{}, {"uvs": "separate"}, {"flip_mirrored": True}, {"points": True}], ids=str)
def test_editor_instances_with_different_primvars_and_materials_share_geometry(tmp_path, orientation, options):
    body = [
        f'uniform token orientation = "{orientation}"\nrel material:binding = </Red>\n',
        format_primvar("texCoord2f st", RANDOM.random((5, 2)), "faceVarying"),
        f"int[] primvars:st:indices = {format_array(RANDOM.integers(5, size=36))}\n",
        format_primvar("texCoord2f lightmap", RANDOM.random((12, 2)), "vertex"),
        format_primvar("color3f displayColor", RANDOM.random((12, 3)), "varying"),
        format_primvar("vector3f flow", RANDOM.random((12, 3)), "vertex"),
        format_primvar("float wear", RANDOM.random(12), "uniform"),
        format_primvar("double mass", 1e9 + RANDOM.random(12), "vertex"),
        format_primvar("int joints", RANDOM.integers(9, size=24), "vertex", "elementSize = 2"),
        format_primvar("string label", list("abcdefghijkl"), "uniform"),
        format_subset("Paint", [0, 5, 6], body="rel material:binding = </Blue>"),
        format_subset("Primer", [1], body="rel material:binding = </Blue>"),
        format_subset("Selection", [0, 1, 11], "groups"),
    ]
    mesh = format_mesh(body="".join(body), metadata=BINDING_API)
    before, after, _ = convert_prims(tmp_path, MATERIALS, mesh, **options)
    assert_same_surface(before, after)
    assert len(list_prims(after, "Mesh")) == 3
    assert count_stored_meshes(after) == 1 + ("flip_mirrored" in options)


@pytest.mark.parametrize("options", [{}, {"points": True}], ids=str)
def test_editor_equal_parts_become_instances_that_blender_imports(tmp_path, options):
    centers = VERTICES.reshape(3, 4, 3).mean(1).repeat(4, 0)
    normals = (VERTICES - centers) / np.linalg.norm(VERTICES - centers, axis=1, keepdims=True)
    body = format_primvar("normal3f normals", normals, "vertex") + "rel material:binding = </Red>"
    before, after, _ = convert_prims(tmp_path, MATERIALS, format_mesh(body=body, metadata=BINDING_API), **options)
    assert_same_surface(before, after)
    assert [prim.IsInstance() for prim in after.GetPrimAtPath("/Wedges").GetChildren()] == [True] * 3
    assert len(after.GetPrototypes()) == 1
    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    bpy.ops.wm.usd_import(filepath=str(tmp_path / "out/a.usd"))
    assert read_visible_corners()["material"].ravel().tolist() == ["Red"] * 36


@pytest.mark.parametrize(
    ("arguments", "other_prim", "expected_reason"),
    [
        ({"body": f"point3f[] points.timeSamples = {{1: {format_array(VERTICES)}, 9: []}}"}, "", "animates points"),
        ({"body": "int[] holeIndices = [1]"}, "", "holeIndices"),
        ({"body": "int[] creaseIndices = [0, 1]"}, "", "creaseIndices"),
        ({"body": f"custom float[] weights = {[1] * 12}"}, "", "weights"),
        ({"body": "vector3f[] primvars:grain = [(1, 0, 0)]"}, "", "primvars:grain"),
        ({"body": format_primvar("float wear", [1, 2], "vertex")}, "", "primvars:wear"),
        ({"metadata": 'prepend apiSchemas = ["SkelBindingAPI"]'}, "", "SkelBindingAPI"),
        ({"metadata": "inherits = </Base>"}, 'class "Base" {\nuniform bool doubleSided = 1\n}', "doubleSided"),
        ({"body": format_subset("Top", [0])}, 'def "User" {\nrel faces = </Wedges/Top>\n}', "relationship"),
        ({"body": 'variantSet "sides" = {\n"two" {\nuniform bool doubleSided = 1\n}\n}'}, "", "sides=two"),
        ({"body": "int[] primvars:skel:jointIndices = [0]"}, "", "skinned"),
        ({}, EXPLICIT_COLLECTION, "explicitOnly"),
        ({}, UNDEFINED_PROTOTYPE, "point instancer"),
        ({"metadata": BINDING_API, "body": "rel material:binding = </Marble>"}, NOISE_MATERIAL, "/Marble/Noise"),
        ({"scheme": "catmullClark", "wedge_count": 1}, "", "subdivision surface"),
    ],
)
def test_editor_irreplaceable_mesh_stays_whole_with_reason(tmp_path, arguments, other_prim, expected_reason):
    before, after, notes = convert_prims(tmp_path, format_mesh(**arguments), other_prim)
    assert describe_layer(after.GetRootLayer()) == describe_layer(before.GetRootLayer())
    (reason,) = get_reasons(notes)
    assert "/Wedges" in reason and expected_reason in reason


def test_editor_referenced_layers_and_textures_are_copied_and_converted(tmp_path):
    directory = tmp_path / "in"
    for offset, name in enumerate(("chair", "stool")):
        mesh = format_mesh(offset=50 * offset)
        write_layer(directory / f"assets/{name}.usda", f'def Xform "Asset" {{\n{mesh}}}')
    for filename in ("wood.png", "tile.1001.png", "tile.1002.png"):
        Image.new("RGB", (2, 2)).save(directory / filename)
    stool = f"""def "Stool" (payload = @./assets/stool.usda@</Asset>) {{
        over "Wedges" ({BINDING_API}) {{
            rel material:binding = </Wood>
        }}
    }}"""
    materials = [
        format_material("Wood"),
        format_material("Tiles", "./tile.<UDIM>.png"),
        format_material("Lost", "x.png"),
    ]
    chairs = [format_instance(f"Chair{x}", x, "@./assets/chair.usda@</Asset>") for x in (0, 20)]
    before, after, notes = convert_prims(tmp_path, stool, *materials, *chairs)
    assert_same_surface(before, after)
    assert any("x.png" in note for note in notes)
    shutil.rmtree(directory)
    moved_directory = (tmp_path / "out").rename(tmp_path / "moved")
    moved = Usd.Stage.Open(str(moved_directory / "a.usd"))
    assert (len(list_prims(moved, "Mesh")), count_stored_meshes(moved)) == (9, 1)
    wood, tiles, lost = (
        moved.GetAttributeAtPath(f"/{name}/Texture.inputs:file").Get() for name in ("Wood", "Tiles", "Lost")
    )
    assert Path(wood.resolvedPath).parent == moved_directory / "textures"
    assert all((moved_directory / tiles.path.replace("<UDIM>", tile)).is_file() for tile in ("1001", "1002"))
    assert lost.path == "x.png"


@pytest.mark.parametrize("occurrence_count", [1, 2])
@pytest.mark.parametrize("instanceable", ["true", "false"])
def test_editor_referenced_asset_keeps_each_occurrences_materials(tmp_path, occurrence_count, instanceable):
    body = "rel material:binding = </Asset/Red>\n"
    body += format_subset("Paint", [0, 4, 8], body="rel material:binding = </Asset/Blue>")
    mesh = format_mesh(body=body, metadata=BINDING_API)
    write_layer(tmp_path / "in/chair.usda", f'def Xform "Asset" {{\n{MATERIALS}{mesh}}}')
    chairs = [format_instance(f"Chair{x}", 20 * x, "@./chair.usda@</Asset>") for x in range(occurrence_count)]
    before, after, _ = convert_prims(tmp_path, *(chair.replace("true", instanceable) for chair in chairs))
    assert_same_surface(before, after)
    assert (len(list_prims(after, "Mesh")), count_stored_meshes(after)) == (3 * occurrence_count, 1)


def test_editor_single_time_samples_are_replaced(tmp_path):
    body = f"""point3f[] points.timeSamples = {{1: {format_array(2 * VERTICES)}}}
    int[] primvars:wear:indices.timeSamples = {{1: {[0, 1, 1] * 4}}}
    {format_primvar("float wear", [0.25, 0.75], "uniform")}"""
    before, after, _ = convert_prims(tmp_path, format_mesh(body=body))
    assert_same_surface(before, after)
    assert len(list_prims(after, "Mesh")) == 3


@pytest.mark.parametrize(("second_texture", "expects_baking"), [("./wood.png", True), ("./tile.<UDIM>.png", False)])
def test_editor_one_unbakeable_material_disables_baking(tmp_path, second_texture, expects_baking):
    Image.new("RGB", (2, 2)).save(tmp_path / "wood.png")
    body = format_primvar("texCoord2f st", np.zeros((36, 2)), "faceVarying") + "rel material:binding = </Wood>\n"
    body += format_subset("Trim", [0], body="rel material:binding = </Trim>")
    materials = [format_material("Wood"), format_material("Trim", second_texture)]
    path = write_layer(tmp_path / "a.usda", format_mesh(body=body, metadata=BINDING_API), *materials)
    UsdEditor(path, []).import_meshes(Settings())
    source = read_snapshot(bpy.context, bpy.context.scene.objects).source
    assert (source.face_pixels is not None) == expects_baking


def test_editor_distant_mesh_keeps_double_precision(tmp_path):
    body = 'double3 xformOp:translate = (4000000.123, 0, 7)\nuniform token[] xformOpOrder = ["xformOp:translate"]'
    before, after, _ = convert_prims(tmp_path, format_mesh(body=body))
    assert_same_surface(before, after)
    location = np.array(bpy.data.objects["Wedges"].matrix_world.translation) + get_scene_origin(bpy.context.scene)
    np.testing.assert_allclose(location, [4000000.123, -7, 0], rtol=0, atol=1e-5)


def test_editor_package_is_converted_with_its_textures(tmp_path):
    Image.new("RGB", (2, 2)).save(tmp_path / "wood.png")
    write_layer(tmp_path / "a.usda", format_mesh(), format_material("Wood"))
    with zipfile.ZipFile(tmp_path / "a.usdz", "w") as package:
        for filename in ("a.usda", "wood.png"):
            package.write(tmp_path / filename, filename)
    before, after, _ = convert_stage(tmp_path / "a.usdz", tmp_path / "out/a.usd")
    assert_same_surface(before, after)
    texture_path = Path(after.GetAttributeAtPath("/Wood/Texture.inputs:file").Get().resolvedPath)
    assert texture_path.read_bytes() == (tmp_path / "wood.png").read_bytes()


def infer_with_baked_instance(source, settings):
    """Give the second instance caps and a one-pixel atlas that samples the source at st = (0.375, 0.125)."""
    result = infer(source, settings)
    (meshed,) = result.built
    atlas = create_pixel_atlas((0.375, 0.125))
    origins = [meshed.origins[0], replace(meshed.origins[1], baked=atlas), meshed.origins[2]]
    return replace(result, built=[replace(meshed, origins=origins, cap_face_count=1)])


def test_editor_mesh_without_implicit_instance_stays_unchanged(tmp_path):
    def infer_first_mesh(source, settings):
        result = infer(source, settings)
        (meshed,) = result.built
        indices = [index for index, origin in enumerate(meshed.origins) if not source.face_objects[origin.faces[0]]]
        matrices = meshed.part.matrices[indices]
        part = Part.from_matrices("Part", meshed.part.scale, matrices, np.full(len(indices), np.nan), np.zeros(4))
        meshed = replace(meshed, part=part, origins=[meshed.origins[index] for index in indices])
        return replace(result, program=replace(result.program, parts=[part], assemblies=[]), built=[meshed])

    prims = [format_mesh(), format_mesh("Other", wedge_count=1, offset=20)]
    before, after, notes = convert_prims(tmp_path, *prims, infer_result=infer_first_mesh)
    assert after.GetPrimAtPath("/Wedges").GetTypeName() == "Xform"
    assert after.GetAttributeAtPath("/Other.points").Get() == before.GetAttributeAtPath("/Other.points").Get()
    assert "implicit parts" in notes[-1]


def test_editor_baked_jpeg_is_written_to_texture_directory(tmp_path):
    Image.new("RGB", (2, 2)).save(tmp_path / "wood.jpg")
    body = format_primvar("texCoord2f st", np.zeros((36, 2)), "faceVarying") + "rel material:binding = </Wood>"
    prims = [format_mesh(body=body, metadata=BINDING_API), format_material("Wood", "../wood.jpg")]
    _, after, _ = convert_prims(tmp_path, *prims, infer_result=infer_with_baked_instance)
    textures = [prim for prim in list_prims(after, "Shader") if prim.GetName() == "Texture"]
    paths = [Path(texture.GetAttribute("inputs:file").Get().resolvedPath) for texture in textures]
    assert [(path.parent, path.suffix) for path in paths] == [(tmp_path / "out/textures", ".jpg")] * 2


def test_editor_baked_instance_gets_copy_of_material(tmp_path):
    (tmp_path / "in").mkdir()
    pixels = np.uint8([[[0, 0, 0], [0, 0, 0]], [[0, 0, 0], [200, 100, 50]]])
    Image.fromarray(pixels).save(tmp_path / "in/wood.png")
    body = format_primvar("texCoord2f st", np.zeros((36, 2)), "faceVarying") + "rel material:binding = </Wood>"
    mesh = format_mesh(body=body, metadata=BINDING_API)
    _, after, _ = convert_prims(tmp_path, mesh, format_material("Wood"), infer_result=infer_with_baked_instance)
    meshes = list_prims(after, "Mesh")
    materials = [UsdShade.MaterialBindingAPI(prim).ComputeBoundMaterial()[0].GetPrim() for prim in meshes]
    (baked,) = [material for material in materials if material.GetPath() != "/Wood"]
    texture = baked.GetChild("Texture")
    assert Image.open(texture.GetAttribute("inputs:file").Get().resolvedPath).getpixel((0, 0))[:3] == (200, 100, 50)
    assert texture.GetAttribute("inputs:st").GetConnections()[0].GetPrimPath() == baked.GetChild("Reader").GetPath()
    assert baked.GetChild("Surface").GetAttribute("inputs:roughness").Get() == 0.125
    assert set(map(tuple, meshes[materials.index(baked)].GetAttribute("primvars:st").Get())) == {(0.5, 0.5)}
    assert [list(prim.GetAttribute("primvars:progrip_cap").Get()) for prim in meshes] == [[0, 0, 0, 1]] * 3
    assert count_stored_meshes(after) == 1


@pytest.mark.parametrize(
    ("filename", "content", "expected_error"),
    [
        ("a.usda", samples.format_usda()[:-40], "cut short"),
        ("a.usdz", "PK", "cut short"),
        ("a.usda", samples.format_usda().replace("3.5", "nan"), "not finite"),
        ("a.usda", samples.format_usda().replace("11]", "12]"), "faceVertexIndices"),
        ("a.usda", "#usda 1.0\n", "no faces"),
    ],
    ids=["truncated", "package", "nan", "index", "empty"],
)
def test_editor_invalid_file_raises(tmp_path, filename, content, expected_error):
    samples.write_files(tmp_path, {filename: content})
    with pytest.raises(ProgripError, match=expected_error):
        UsdEditor(tmp_path / filename, []).import_meshes(Settings())


@pytest.mark.slow
def test_convert_usd_to_usd_writes_report_program_and_preview(tmp_path):
    padding = f'def "Notes" {{\nstring text = "{"x" * 10_000}"\n}}'
    write_layer(tmp_path / "in/compressible.usda", format_mesh(), padding)
    write_layer(tmp_path / "in/small.usda", format_mesh())
    assert samples.run_convert_command(tmp_path / "in", tmp_path / "out", "--format", "usd", "--preview") == 0
    for name, is_larger in (("compressible", False), ("small", True)):
        entry = samples.read_report(tmp_path / "out")[f"{name}.usd"]
        output_path = tmp_path / f"out/{name}.usd"
        assert [entry[key] for key in ("parts", "copies", "faces_before", "faces_after")] == [1, 3, 12, 4]
        assert (output_path.stat().st_size > (tmp_path / f"in/{name}.usda").stat().st_size) == is_larger
        assert any("larger than the input" in note for note in entry["notes"]) == is_larger
        assert UsdGeom.GetStageUpAxis(Usd.Stage.Open(str(output_path))) == "Y"
        assert len(program_file.load(output_path.with_suffix(".progrip")).parts[0].errors) == 3
        assert output_path.with_suffix(".preview.png").is_file()
