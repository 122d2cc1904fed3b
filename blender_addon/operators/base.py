"""Base classes for blocking operators and for time-sliced modal operators."""

import time
from typing import Any

import bpy
from bpy.types import Context, Event, Operator

from progrip_core.errors import ProgripError

from ..progress import ProgressGenerator, ProgressStep, map_generator, run_to_completion
from ..ui import pattern_panel, summary
from ..ui.state import JobState
from ..ui.widgets import request_redraw

NO_UNDO_OPTIONS: Any = set()
UNDO_OPTIONS: Any = {"UNDO"}
REGISTER_UNDO_OPTIONS: Any = {"REGISTER", "UNDO"}
UNSAVED_OPTIONS: Any = {"SKIP_SAVE"}  # Of a property that does not keep its value from the previous call.
HIDDEN_UNSAVED_OPTIONS: Any = {"HIDDEN", *UNSAVED_OPTIONS}

TIMER_INTERVAL_SECONDS = 0.02
BLOCKING_POLL_INTERVAL_SECONDS = 0.005
TIME_SLICE_SECONDS = 0.04  # Work done before control returns to Blender's event loop.
REDRAW_INTERVAL_SECONDS = 0.25  # Redraws compete with the worker for the CPU.
NAVIGATION_EVENT_TYPES = (
    "MOUSEMOVE",
    "MIDDLEMOUSE",
    "WHEELUPMOUSE",
    "WHEELDOWNMOUSE",
    "TRACKPADPAN",
    "TRACKPADZOOM",
    "NDOF_MOTION",
)


class BlockingOperator(Operator):
    """An operator that completes within `execute`. Subclasses implement `run_blocking`."""

    bl_options = REGISTER_UNDO_OPTIONS

    @classmethod
    def get_poll_error(cls, context: Context) -> str | None:
        """Return the tooltip of the disabled button, or None if the operator can run."""
        return None

    @classmethod
    def poll(cls: Any, context: Any) -> bool:
        """Return whether the operator can run, and tell Blender the reason if it cannot."""
        error = "ProGRIP is busy. Wait, or press Esc" if JobState.running_operator else cls.get_poll_error(context)
        if error:
            cls.poll_message_set(error)
        return not error

    def run_blocking(self, context: Context) -> str:
        """Do the work and return a status message. Raise any `ProgripError` before modifying the scene."""
        raise NotImplementedError

    def execute(self, context: Any) -> Any:
        """Call `run_blocking`, and report its outcome."""
        try:
            return self.report_success(self.run_blocking(context))
        except ProgripError as error:
            return self.report_failure(str(error))

    def report_success(self, message: str) -> set[str]:
        """Report `message`, clear the panel's error, and return the operator's status."""
        JobState.error_message = ""
        self.report({"INFO"}, message)
        return {"FINISHED"}

    def report_failure(self, message: str, severity: Any = "ERROR") -> set[str]:
        """Report `message`, and return the operator's status."""
        self.report({severity}, message)
        return {"CANCELLED"}


class ModalOperator(BlockingOperator):
    """A long-running operator. Subclasses implement `run_steps`.

    When invoked from the UI it runs in time slices, and Esc cancels it. When executed from a script it blocks.
    """

    bl_options = UNDO_OPTIONS  # Without REGISTER, because the redo panel would rerun it in one blocking call.
    is_committed = False
    is_interactive = False
    interruption_reason = ""

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Do the work incrementally, and return a status message."""
        raise NotImplementedError

    def run_blocking(self, context: Context) -> str:
        """Drain `run_steps`, sleeping between polls of the worker."""
        return run_to_completion(map_generator(self.run_steps(context), _sleep_if_waiting))

    def prompt_user(self, context: Context, event: Event) -> Any:
        """Start at once. An override can open a dialog or a file browser, which then calls `execute`."""
        return self.execute(context)

    def invoke(self, context: Any, event: Any) -> Any:
        """Mark this run as interactive, and call `prompt_user`."""
        self.is_interactive = True
        return self.prompt_user(context, event)

    def execute(self, context: Any) -> Any:
        """Start the modal job, or block if the operator was not invoked from the UI."""
        if not self.is_interactive:
            return super().execute(context)
        self.steps = self.run_steps(bpy.context)
        self.timer = context.window_manager.event_timer_add(TIMER_INTERVAL_SECONDS, window=context.window)
        self.last_redraw_time = 0.0
        JobState.running_operator = self
        JobState.progress = ProgressStep("Starting", 0)
        JobState.error_message = ""
        context.window_manager.modal_handler_add(self)
        return {"RUNNING_MODAL"}

    def modal(self, context: Any, event: Any) -> Any:
        """Advance the job on timer events, and block other events unless they are safe."""
        if event.type == "ESC" and event.value == "PRESS" and not self.is_committed:
            self.interrupt("Cancelled. Nothing was changed")
        if self.interruption_reason:
            self.cancel(context)
            return self.report_failure(self.interruption_reason, "WARNING")
        if event.type != "TIMER":
            is_safe = event.type in NAVIGATION_EVENT_TYPES or JobState.progress.allows_user_edits
            return {"PASS_THROUGH"} if is_safe else {"RUNNING_MODAL"}
        if any(operator.bl_idname.startswith("TRANSFORM") for operator in context.window.modal_operators):
            return {"PASS_THROUGH"}  # An interactive transform must end before the job reads the scene.
        try:
            self._run_time_slice(context)
        except StopIteration as stop:
            self.cancel(context)
            return self.report_success(stop.value)
        except ProgripError as error:
            self.cancel(context)
            JobState.error_message = str(error)
            self.report_failure(JobState.error_message)
            return {"FINISHED"} if self.is_committed else {"CANCELLED"}  # FINISHED pushes an undo step.
        except BaseException:
            self.cancel(context)
            raise
        return {"PASS_THROUGH"}

    def interrupt(self, reason: str) -> None:
        """Roll back the job's partial work immediately. The operator exits at its next event."""
        self.steps.close()
        self.interruption_reason = reason
        JobState.error_message = reason
        JobState.running_operator = None

    def cancel(self, context: Any) -> None:
        """Release the job and its timer. Blender also calls this on file load, on exit and on a dismissed dialog."""
        if not hasattr(self, "timer"):
            return
        self.steps.close()
        JobState.running_operator = None
        context.window_manager.event_timer_remove(self.timer)
        del self.timer
        if context.workspace:
            context.workspace.status_text_set(None)
        summary.clear_cache()  # The panels may have drawn while the job had changed only some of the records.
        pattern_panel.clear_cache()
        request_redraw(context)

    def _run_time_slice(self, context: Any) -> None:
        """Advance the job until it waits for the worker, changes stage or exhausts the time slice."""
        initial_stage = JobState.progress.stage
        deadline = time.monotonic() + TIME_SLICE_SECONDS
        step = next(self.steps)
        while not step.is_waiting and step.stage == initial_stage and time.monotonic() < deadline:
            step = next(self.steps)
        JobState.progress = step
        self.is_committed |= step.is_committed
        if step.stage != initial_stage or time.monotonic() > self.last_redraw_time + REDRAW_INTERVAL_SECONDS:
            self.last_redraw_time = time.monotonic()
            context.workspace.status_text_set(f"ProGRIP: {step.stage} ({step.fraction:.0%}). Esc cancels")
            request_redraw(context)


def _sleep_if_waiting(step: ProgressStep) -> None:
    if step.is_waiting:
        time.sleep(BLOCKING_POLL_INTERVAL_SECONDS)
