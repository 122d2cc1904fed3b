"""The operator that runs the worker's diagnostics."""

from bpy.types import Context

from progrip_core.errors import ProgripError
from progrip_core.worker.tasks import Task

from ..preferences import get_network_settings
from ..progress import ProgressGenerator, call_worker
from ..ui.state import setup_diagnostics
from .base import NO_UNDO_OPTIONS, ModalOperator


class PROGRIP_OT_check_setup(ModalOperator):
    """Start the worker, load its libraries and the weights, and name any problem and its fix"""

    bl_idname = "progrip.check_setup"
    bl_label = "Check Setup"
    bl_options = NO_UNDO_OPTIONS

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Run the diagnostics, store them for the preferences page, and fail with the first problem."""
        setup_diagnostics[:] = [(True, "Checking. This can take a minute the first time")]
        diagnostics: list[tuple[bool, str]] = []
        try:
            diagnostics = yield from call_worker("Checking the setup", Task.RUN_DIAGNOSTICS, get_network_settings())
        except ProgripError as error:
            diagnostics = [(False, str(error))]
        finally:
            setup_diagnostics[:] = diagnostics
        if problems := [message for passed, message in setup_diagnostics if not passed]:
            raise ProgripError(problems[0])
        return "ProGRIP is ready"
