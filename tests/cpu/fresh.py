"""For tests that need a process of their own: one without torch, or one that may crash."""

import functools
import subprocess
import sys
from pathlib import Path


def in_fresh_process(test):
    """Runs the test's body in a new interpreter. Its parameters must be literals."""

    @functools.wraps(test)
    def launch(**parameters):
        script = (
            f"import runpy; module = runpy.run_path({test.__code__.co_filename!r}); "
            f"module[{test.__name__!r}].__wrapped__(**{parameters!r})"
        )
        result = subprocess.run(
            [sys.executable, "-X", "faulthandler", "-c", script],
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stderr

    return launch


def status(field):
    """A number from Linux's account of this process, in bytes where it is a size."""
    lines = Path("/proc/self/status").read_text().splitlines()
    _, number, *unit = next(line for line in lines if line.startswith(f"{field}:")).split()
    return int(number) * (1024 if unit else 1)
