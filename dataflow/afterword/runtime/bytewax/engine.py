"""Starts Bytewax, and prepares its recovery store."""

import shutil
import time
from datetime import timedelta
from pathlib import Path
from typing import Final

from bytewax._bytewax import cluster_main
from bytewax.recovery import RecoveryConfig, init_db_dir

from afterword.model.cluster import Cluster
from afterword.runtime.bytewax.dataflow import build_dataflow
from afterword.runtime.bytewax.errors import translate_engine_error
from afterword.runtime.job import Job

# A process connects to those before it, and Bytewax waits a whole second if one is not listening yet.
_START_STAGGER_S: Final = 0.03


def run_job(job: Job, snapshot_directory: Path, epoch_interval: timedelta) -> None:
    """Run `job` from the snapshots in `snapshot_directory`. Blocks until every process's source has ended."""
    cluster, dataflow = job.flow.cluster, build_dataflow(job)
    time.sleep(cluster.index * _START_STAGGER_S)
    try:
        # The other entry points print a Rust backtrace for any exception in a callback.
        cluster_main(
            dataflow,
            list(cluster.peers),
            cluster.index,
            epoch_interval=epoch_interval,
            recovery_config=RecoveryConfig(snapshot_directory),
        )
    except BaseException as error:  # A Rust panic is not an `Exception`.
        raise translate_engine_error(error, snapshot_directory) from None


def initialize_snapshot_directory(path: Path, cluster: Cluster) -> None:
    """Replace `path` with an empty recovery store that has only this process's partition."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    init_db_dir(path, cluster.size)
    for partition in list(path.iterdir()):
        if not partition.name.startswith(f"part-{cluster.index}."):
            partition.unlink()
