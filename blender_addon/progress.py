"""Long-running work as generators of progress steps, which a modal operator time-slices and a script drains."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

from progrip_core.worker.tasks import Task

from . import preferences

ReturnT = TypeVar("ReturnT")


@dataclass(frozen=True)
class ProgressStep:
    """The state of a job at a point where it can be suspended.

    Attributes:
        stage: Label for the progress bar.
        fraction: Completed fraction, from 0 to 1.
        is_waiting: The job is polling the worker process.
        allows_user_edits: The job holds no datablock reference, and will verify that its input is unchanged.
        is_committed: The job has modified the scene, and can no longer be canceled.
    """

    stage: str
    fraction: float
    is_waiting: bool = False
    allows_user_edits: bool = False
    is_committed: bool = False


ProgressGenerator = Generator[ProgressStep, None, ReturnT]


def call_worker(
    stage: str | None, task: Task, *arguments: Any, progress_fraction: float = 1.0
) -> ProgressGenerator[Any]:
    """Run a task in the worker process, yielding a step at each poll.

    Args:
        stage: Label for the progress bar. None shows the stages that the task reports.
        task: The function to run.
        *arguments: Its positional arguments.
        progress_fraction: The fraction of the progress bar that the task spans.

    Returns:
        The task's return value.
    """

    def create_step(report: tuple[str, float]) -> ProgressStep:
        task_stage, task_fraction = report
        return ProgressStep(stage or task_stage, task_fraction * progress_fraction, is_waiting=True)

    reports = preferences.get_worker().run_task(task, arguments)
    return (yield from map_generator(reports, create_step))


def map_generator(
    generator: Generator[Any, None, ReturnT], convert: Callable[[Any], Any]
) -> Generator[Any, None, ReturnT]:
    """Delegate to `generator` as `yield from` does, but apply `convert` to each item."""
    with closing(generator):
        try:
            while True:
                yield convert(next(generator))
        except StopIteration as stop:
            return stop.value


def run_to_completion(generator: Generator[Any, None, ReturnT]) -> ReturnT:
    """Drain `generator`, discarding its items, and return its return value."""
    try:
        while True:
            next(generator)
    except StopIteration as stop:
        return stop.value
