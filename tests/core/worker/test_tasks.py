import pkgutil

import pytest

from progrip_core.worker.tasks import Task


@pytest.mark.slow
@pytest.mark.parametrize("task", Task)
def test_task_import_path_resolves_to_function(task):
    assert pkgutil.resolve_name(f"progrip_core.{task}").__name__ == task.name.lower()
