"""Runs `afterword` commands, in a subprocess or in the test's process."""

import gc
import logging
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from io import BytesIO, TextIOWrapper
from pathlib import Path
from unittest.mock import patch

from afterword.cli.app import main
from tests.support.rows import read_rows

COMMAND = [sys.executable, "-m", "afterword"]


def build_environment(**settings):
    """Return this process's environment, with an `AFTERWORD_*` variable for each of `settings`."""
    return os.environ | {f"AFTERWORD_{name.upper()}": str(value) for name, value in settings.items()}


def build_file_options(files):
    """Return the command-line options for `files`, which maps input format names to paths."""
    return [arg for format_name, path in files.items() for arg in (f"--{format_name}", path)]


def run_afterword(*args, **settings):
    """Run `afterword` with `args` and `settings` in a subprocess, and return the `CompletedProcess`."""
    return subprocess.run(
        [*COMMAND, *args], env=build_environment(**settings), capture_output=True, text=True
    )


def run_in_process(*args, **settings):
    """Like `run_afterword`, but call the command's `main` in this process, which saves the imports.

    Call it on the main thread, and not for a command that forks or that runs until a signal. An unexpected
    exception propagates, and output that bypasses `sys.stdout` and `sys.stderr` is not captured.
    """
    argv, exit_code = ["afterword", *map(str, args)], 0
    stdout, stderr = (TextIOWrapper(BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with (
        patch.dict(os.environ, build_environment(**settings)),
        patch.object(sys, "argv", argv),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        isolate_user_imports(),
        _restore_process_state(),
    ):
        try:
            main()
        except SystemExit as system_exit:
            exit_code = system_exit.code or 0
    return subprocess.CompletedProcess(
        argv, exit_code, stdout.buffer.getvalue().decode(), stderr.buffer.getvalue().decode()
    )


def run_replay(files, output_directory, /, *args, **settings):
    """Replay `files`, by default with the offline judge, and return the rows by stream and the stdout.

    It runs in this process unless `args` has `--processes`, since forking a process with threads is unsafe.
    """
    run_command = run_afterword if "--processes" in args else run_in_process
    settings = {"judge_provider": "offline"} | settings
    result = run_command("replay", *build_file_options(files), "--out", output_directory, *args, **settings)
    assert result.returncode == 0, result.stderr
    return read_rows(output_directory), result.stdout


def get_error_line(result):
    """Assert that the command of `result` exited with 1 and wrote one line to stderr, and return the line."""
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    return line


def parse_summary_table(stdout):
    """Return the sections of a replay's summary by title, each as its total and its counts by disposition."""
    sections, table = {}, stdout.partition("\nScorer")[0]
    for indent, title, digits in re.findall(r"^( *)(\S.*?)  +([\d,]+)\b", table, re.M):
        count = int(digits.replace(",", ""))
        if not indent:
            sections[title] = count, (disposition_counts := {})
        else:
            disposition_counts[title] = count
    return sections


@contextmanager
def isolate_user_imports():
    """Apply `PYTHONPATH` to `sys.path`. On exit, restore it and unload the modules from the added entries.

    Loading a config file also adds its directory, and tests reuse module names.
    """
    original_path = sys.path.copy()
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    try:
        yield
    finally:
        added_directories = {Path(entry) for entry in sys.path if entry not in original_path}
        sys.path[:] = original_path
        for name, module in sys.modules.copy().items() if added_directories else ():
            if (file := getattr(module, "__file__", None)) and any(
                Path(file).is_relative_to(directory / name.partition(".")[0])
                or Path(file).parent == directory
                for directory in added_directories
            ):
                del sys.modules[name]


@contextmanager
def _restore_process_state():
    """On exit, undo a command's changes to the garbage collector, the SIGTERM handler and logging."""
    package_logger = logging.getLogger("afterword")
    with ExitStack() as stack:
        stack.callback(gc.unfreeze)
        stack.callback(gc.set_threshold, *gc.get_threshold())
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.callback(logging.captureWarnings, False)
        stack.callback(package_logger.setLevel, package_logger.level)
        # The command closes the root logger's handlers, so it must not see pytest's.
        stack.enter_context(patch.object(logging.root, "handlers", []))
        yield
