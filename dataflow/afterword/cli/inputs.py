"""The options that name input files, which are derived from the registry of input formats."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from afterword.errors import AfterwordError
from afterword.ingestion.registry import USER_FORMATS

type FileOptions = Mapping[str, list[Path]]
"""The paths that were given, by the name of their format."""


def add_file_options[T](command: Callable[..., T]) -> Callable[..., T]:
    """Give `command` an option `--<format>` for each input format, passed as its argument `files`."""

    @wraps(command)
    def call_with_files(**options: Any) -> T:
        paths_by_format = {input_format.name: options.pop(input_format.name) for input_format in USER_FORMATS}
        return command(files={name: paths for name, paths in paths_by_format.items() if paths}, **options)

    file_parameters = [
        inspect.Parameter(
            input_format.name,
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=None,
            annotation=Annotated[
                list[Path] | None, typer.Option(metavar="FILE", help=input_format.file_help)
            ],
        )
        for input_format in USER_FORMATS
    ]
    other_parameters = [
        value for name, value in inspect.signature(command).parameters.items() if name != "files"
    ]
    call_with_files.__signature__ = inspect.Signature(file_parameters + other_parameters)  # type: ignore[attr-defined]
    return call_with_files


def validate_files(files: FileOptions) -> FileOptions:
    """Return `files`. Raises `AfterwordError` if there are none, or if one is missing or a directory."""
    if not files:
        *others, last = (f"--{input_format.name}" for input_format in USER_FORMATS)
        raise AfterwordError(f"there is nothing to read: give {', '.join(others)} or {last}")
    for format_name, paths in files.items():
        for path in paths:
            if not path.exists() or path.is_dir():
                raise AfterwordError(
                    f"--{format_name}: {path} is {'a directory' if path.is_dir() else 'missing'}"
                )
    return files
