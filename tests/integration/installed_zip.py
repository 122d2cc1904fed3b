"""Install a zip into an empty Blender profile and run Find Parts: python installed_zip.py ZIP [MESH.obj].

With the full zip, run it in a Python that has the bpy wheel and no torch.
"""

import os
import sys
import tempfile

with tempfile.TemporaryDirectory() as profile:
    os.environ["BLENDER_USER_RESOURCES"] = profile
    import bpy

    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    bpy.ops.extensions.package_install_files(filepath=sys.argv[1], repo="user_default", enable_on_install=True)
    preferences = bpy.context.preferences.addons["bl_ext.user_default.progrip"].preferences
    preferences.python = os.environ.get("PROGRIP_TEST_WORKER", "")
    if sys.argv[2:]:
        bpy.ops.progrip.check_setup()
        bpy.ops.wm.obj_import(filepath=sys.argv[2])
    else:
        bpy.ops.mesh.primitive_monkey_add()
        bpy.context.object.modifiers.new("Row", "ARRAY").count = 3
    bpy.ops.progrip.infer(find="all" if sys.argv[2:] else "loose")
    heavy_modules = sorted({"torch", "scipy", "igl"} & sys.modules.keys())
    max_instance_count = max(mesh_data.users for mesh_data in bpy.data.meshes)
    print(f"Max instance count: {max_instance_count}. Loaded in Blender: {heavy_modules}", flush=True)
    bpy.ops.preferences.addon_disable(module="bl_ext.user_default.progrip")
