"""The system libraries that the bpy wheel needs on Linux.

As a script, this prints the missing Debian packages. With --check, it fails if any is missing.
"""

import sys
from ctypes.util import find_library

PACKAGES_BY_LIBRARY = {
    "GL": "libgl1",
    "gomp": "libgomp1",
    "SM": "libsm6",
    "Xfixes": "libxfixes3",
    "Xi": "libxi6",
    "xkbcommon": "libxkbcommon0",
    "Xrender": "libxrender1",
    # Only for previews:
    "EGL": "libegl1",
    "EGL_mesa": "libegl-mesa0 libgl1-mesa-dri",
}


def find_missing_packages() -> str:
    """Return the names of the missing Debian packages, separated by spaces."""
    if sys.platform != "linux":
        return ""
    return " ".join(package for library, package in PACKAGES_BY_LIBRARY.items() if not find_library(library))


def format_install_hint() -> str:
    """Return instructions for installing the missing packages, or an empty string if there are none."""
    packages = find_missing_packages()
    return packages and f"System libraries are missing. On Debian or Ubuntu: sudo apt-get install {packages}"


if __name__ == "__main__":
    if "--check" in sys.argv:
        sys.exit(format_install_hint() or None)
    print(find_missing_packages())
