"""The messages for libraries that do not load. Windows' errors are simulated."""

import io
import threading

import pytest

from progrip_core.settings import Settings
from progrip_core.worker import diagnostics, serialization, server
from progrip_core.worker.tasks import Task


def make_windows_error(code):
    error = OSError(f'[WinError {code}] Error loading "c10.dll" or one of its dependencies')
    error.winerror = code
    return error


@pytest.mark.parametrize(
    ("error", "needs_runtime"),
    [
        (make_windows_error(126), True),
        (make_windows_error(1114), True),
        (ImportError("DLL load failed while importing _C: The specified module could not be found."), True),
        (make_windows_error(112), False),
        (ImportError("libgomp.so.1: cannot open shared object file"), False),
    ],
)
def test_run_and_check_setup_on_load_error_name_visual_cpp_runtime(error, needs_runtime, tmp_path, monkeypatch):
    def raise_error(_name):
        raise error

    serialization.write_message((Task.INFER_PARTS, ()), tmp_path / "1.call")
    with monkeypatch.context() as patch:
        patch.setattr(server.pkgutil, "resolve_name", raise_error)
        patch.setattr(diagnostics.importlib, "import_module", raise_error)
        run_message = server._run_job(tmp_path / "1", io.StringIO(), threading.Event())
        _, setup_message = diagnostics.run_diagnostics(Settings())[-1]
    assert ["vc_redist.x64.exe" in message for message in (run_message, setup_message)] == [needs_runtime] * 2
