"""Tests that a custom check's code and its version come from the same source text."""

import os
import py_compile
import sys
from importlib import import_module

import pytest

from afterword.config.file import load_config
from afterword.config.settings import Settings
from afterword.errors import AfterwordError
from afterword.model.series import compute_scorer_version
from tests.support.tasks import build_outcome_task

# These have the same length, so only the modification time could invalidate cached bytecode.
OLD_SOURCE = "def check(activation):\n    return 1 == 1\n"
NEW_SOURCE = "def check(activation):\n    return 1 == 2\n"
OLD_RESULT = (True, compute_scorer_version("custom", OLD_SOURCE))
NEW_RESULT = (False, compute_scorer_version("custom", NEW_SOURCE))


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """A function that writes a file beside the config file, always with the same modification time."""

    def write_module(relative_path, source):
        (path := tmp_path / relative_path).parent.mkdir(exist_ok=True)
        path.write_bytes(source.encode())
        os.utime(path, (1e9, 1e9))
        return path

    monkeypatch.syspath_prepend(tmp_path)
    yield write_module
    for name in [name for name in sys.modules if name.startswith("user_")]:
        del sys.modules[name]


@pytest.fixture
def load_check(tmp_path):
    """A function that loads a config file with the custom check `function_name`, and returns the check."""

    def load_check(function_name="user_checks:check"):
        (tmp_path / "afterword.toml").write_text(f"checks.custom.function = '{function_name}'")
        return load_config(Settings(config=tmp_path / "afterword.toml")).checks[-1]

    return load_check


def get_result_and_version(check):
    """Return what `check` returns for an arbitrary activation, and its version."""
    return check.function(build_outcome_task().context), check.scorer.prompt_version


@pytest.mark.parametrize("is_already_imported", [False, True])
@pytest.mark.parametrize(
    ("function_name", "edited_path", "other_files"),
    [
        ("user_checks:check", "user_checks.py", {}),
        ("user_package.rules:check", "user_package/rules.py", {"user_package/__init__.py": ""}),
        ("user_package:check", "user_package/rules.py", {"user_package/__init__.py": "from .rules import *"}),
        ("user_checks:check", "user_rules.py", {"user_checks.py": "from user_rules import check"}),
        (
            "user_checks:rules.check",
            "user_namespace/rules.py",
            {"user_checks.py": "from user_namespace import rules"},
        ),
    ],
)
def test_reload_after_an_edit_keeps_the_loaded_code_and_its_version(
    write_module, load_check, function_name, edited_path, other_files, is_already_imported, caplog
):
    for path, source in other_files.items():
        write_module(path, source)
    py_compile.compile(write_module(edited_path, OLD_SOURCE))
    if is_already_imported:
        import_module(function_name.partition(":")[0])
    old_check = load_check(function_name)

    write_module(edited_path, NEW_SOURCE)
    assert (
        get_result_and_version(load_check(function_name)) == get_result_and_version(old_check) == OLD_RESULT
    )
    assert "its new code is loaded at the next start" in caplog.text


def test_edit_after_an_import_by_other_code_is_refused(write_module, load_check):
    write_module("user_checks.py", "from user_rules import check")
    write_module("user_rules.py", OLD_SOURCE)
    import_module("user_checks")
    write_module("user_rules.py", NEW_SOURCE)
    with pytest.raises(AfterwordError, match="edited after it was imported: restart"):
        load_check()


def test_edit_between_import_and_hashing_is_refused(write_module, load_check):
    overwrite_file = f"import pathlib\npathlib.Path(__file__).write_text({NEW_SOURCE!r})\n"
    write_module("user_checks.py", OLD_SOURCE + overwrite_file)
    with pytest.raises(AfterwordError, match="edited after it was imported: restart"):
        load_check()


def test_module_is_executed_once_even_if_a_provider_imported_it_first(write_module, load_check):
    path = write_module(
        "user_checks.py", OLD_SOURCE + "with open(__file__ + '.log', 'a') as log: log.write('x')"
    )
    import_module("user_checks")
    assert get_result_and_version(load_check()) == get_result_and_version(load_check()) == OLD_RESULT
    assert path.with_suffix(".py.log").read_text() == "x"


def test_invalid_edit_does_not_affect_the_loaded_check(write_module, load_check):
    write_module("user_checks.py", OLD_SOURCE)
    load_check()
    write_module("user_checks.py", "def check(")
    assert get_result_and_version(load_check()) == OLD_RESULT


def test_module_that_is_added_while_running_is_loaded(write_module, load_check):
    write_module("user_checks.py", OLD_SOURCE)
    load_check()
    write_module("user_new_checks.py", NEW_SOURCE)
    assert get_result_and_version(load_check("user_new_checks:check")) == NEW_RESULT


@pytest.mark.parametrize(
    ("source", "released_version"),
    [
        (OLD_SOURCE, "custom-abaa288d"),
        ("\ufeff" + OLD_SOURCE.replace("\n", "\r\n").rstrip(), "custom-abaa288d"),
        ("import functools\n\f\n@functools.cache\n" + OLD_SOURCE, "custom-d982dc6e"),
        ("check = lambda activation: True\n", "custom-ca5be4d9"),
        ("class Check:\n    def __call__(self, activation): ...\ncheck = Check()\n", "custom-95197860"),
        ("class check:\n    def __init__(self, activation): ...\n", "custom-120a9987"),
    ],
)
def test_version_equals_the_released_version(write_module, load_check, source, released_version):
    write_module("user_checks.py", source)
    assert load_check().scorer.prompt_version == released_version
