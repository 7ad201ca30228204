"""Runs the simulated service and the savepoint commands on real state directories."""

from contextlib import ExitStack, contextmanager

from afterword.config.file import load_config
from afterword.config.settings import Settings
from afterword.runtime.bytewax.engine import initialize_snapshot_directory
from afterword.state.directory import open_state
from afterword.state.migrations.format_1_directory import migrate_directory
from tests.simulation.process import ProcessState
from tests.support.command import run_in_process


class ClusterDirectories:
    """The state directories of `process_count` processes under `root`, which all have `settings`."""

    def __init__(self, root, process_count=1, **settings):
        self.paths = [root / f"state-{index}" for index in range(process_count)]
        self.settings = settings

    def get_settings(self, index):
        """Return the settings of process `index`. Nothing connects to its peers."""
        peers = ",".join(f"127.0.0.1:{port}" for port in range(1, len(self.paths) + 1))
        return self.settings | {"state_dir": self.paths[index], "peers": peers, "process_index": index}

    def run_command(self, *args, index=0):
        """Run an `afterword` command as process `index`, and return the `CompletedProcess`."""
        return run_in_process(*args, **self.get_settings(index))

    def run_on_all(self, *args):
        """Run an `afterword` command as each process, assert that it succeeds, and return the last stdout."""
        for index in range(len(self.paths)):
            result = self.run_command(*args, index=index)
            assert result.returncode == 0, result.stderr
        return result.stdout

    @contextmanager
    def open(self, index=0):
        """Yield the `StateDirectory` of process `index`, migrated as at start-up if it is in format 1."""
        settings = Settings(**self.get_settings(index))
        cluster = settings.get_cluster()
        with open_state(
            self.paths[index], cluster, settings.agent_id, settings.window_s, initialize_snapshot_directory
        ) as state:
            if state.needs_migration:
                migrate_directory(state, cluster, load_config(settings).label_scorer.bad_labels)
            yield state

    def read_entries(self, index=0):
        """Return the whole database of process `index` as a dictionary."""
        with self.open(index) as state:
            return dict(state.database.scan(b"", b"\xff"))

    @contextmanager
    def attach(self, service):
        """Give the stopped `SimulatedService` these directories, and stop it at the end of the block.

        They must be new, restored or migrated, since the simulated engine keeps its snapshots in memory.
        """
        with ExitStack() as stack:
            states = [stack.enter_context(self.open(index)) for index in range(len(self.paths))]
            service.states = [
                ProcessState(
                    database=state.database,
                    spend_file=state.spend_file,
                    journal_file=state.journal_file,
                    first_revision=state.manifest.first_revision,
                )
                for state in states
            ]
            yield service
            service.stop()
            for state in states:
                state.update_manifest(runs=(str(service.clock.now_ms()),), is_stopped=True)
