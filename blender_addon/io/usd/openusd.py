"""The OpenUSD modules that Blender bundles."""

from ...bpy_utils.compat import expose_bundled_modules

expose_bundled_modules()

from pxr import Gf, Sdf, Tf, Usd, UsdGeom, UsdShade, UsdUtils, Vt  # noqa: E402

__all__ = ["Gf", "Sdf", "Tf", "Usd", "UsdGeom", "UsdShade", "UsdUtils", "Vt"]
