"""`afterword savepoint` and `afterword restore`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from google.api_core.exceptions import GoogleAPIError
from google.auth.exceptions import GoogleAuthError
from google.cloud.storage.exceptions import InvalidResponse

from afterword.clock import format_rfc3339
from afterword.config.file import load_config
from afterword.config.settings import Settings
from afterword.errors import AfterwordError
from afterword.runtime.bytewax.engine import initialize_snapshot_directory
from afterword.state.directory import MANIFEST_FILE, StateDirectory, open_state
from afterword.state.savepoint import Savepoint


def create_savepoint(settings: Settings, location: str) -> None:
    """Save this process's state directory to the savepoint at `location`."""
    if not (settings.require_state_dir() / MANIFEST_FILE).exists():
        raise AfterwordError(f"{settings.state_dir} holds no state: check AFTERWORD_STATE_DIR")
    cluster = settings.get_cluster()
    with _open_state_directory(settings, for_restore=False) as state, _translate_storage_errors(location):
        Savepoint(location).save(state, cluster)
    print(f"saved process {cluster.index} of {cluster.size} to {location}")


def restore_savepoint(settings: Settings, location: str, rewound: bool) -> None:
    """Fill this process's empty state directory from the savepoint at `location`.

    `rewound` means that the service has run since the savepoint, so new revisions must supersede its rows.
    """
    cluster = settings.get_cluster()
    with _open_state_directory(settings, for_restore=True) as state, _translate_storage_errors(location):
        Savepoint(location).restore(
            state,
            cluster,
            rewound,
            lambda: load_config(settings).label_scorer.bad_labels if settings.config else None,
        )
    print(f"restored process {cluster.index} of {cluster.size} into {settings.state_dir}")
    if rewound:
        print(
            f"before starting, seek the input subscriptions to {format_rfc3339(state.manifest.complete_ms)}"
        )


def _open_state_directory(settings: Settings, *, for_restore: bool) -> AbstractContextManager[StateDirectory]:
    return open_state(
        settings.require_state_dir(),
        settings.get_cluster(),
        settings.agent_id,
        settings.window_s,
        initialize_snapshot_directory,
        for_restore=for_restore,
    )


@contextmanager
def _translate_storage_errors(location: str) -> Iterator[None]:
    """Re-raise an error of Cloud Storage as an `AfterwordError` that names `location`."""
    try:
        yield
    except (GoogleAPIError, GoogleAuthError, InvalidResponse) as error:
        raise AfterwordError(f"{location}: {error}") from error
