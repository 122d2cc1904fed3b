"""ProGRIP for Blender.

This is also the package of the `progrip` command, so it does not import bpy until `register` is called.
"""


def register() -> None:
    """Register the add-on with Blender."""
    from . import registration

    registration.register()


def unregister() -> None:
    """Unregister the add-on and stop its worker process."""
    from . import registration

    registration.unregister()
