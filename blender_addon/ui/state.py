"""Runtime state that the operators write and the panels display."""

from typing import Any

from bpy.app.handlers import persistent

from ..progress import ProgressStep

setup_diagnostics: list[tuple[bool, str]] = []  # (passed, message) for each check of the last Check Setup.


class JobState:
    """The progress of the running job, or the error of the last job that failed."""

    running_operator: Any = None  # A ModalOperator, which this layer cannot import.
    progress = ProgressStep("", 0)
    error_message = ""


@persistent
def interrupt_job_on_undo(*_: Any) -> None:
    """Interrupt the running job before an undo invalidates its datablock references."""
    if JobState.running_operator:
        JobState.running_operator.interrupt("Stopped by an undo. ProGRIP changed nothing")


@persistent
def interrupt_job_on_load(*_: Any) -> None:
    """Interrupt the running job, and clear the last error, before another file is loaded."""
    JobState.error_message = ""
    if JobState.running_operator:
        JobState.running_operator.interrupt("Stopped because another file was opened. ProGRIP changed nothing")
