"""Tests that run the whole dataflow on Bytewax, in the test's process."""

import os
import subprocess
import sys
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from hypothesis import given, settings
from hypothesis import strategies as st

from afterword.config.file import load_config
from afterword.config.settings import Settings
from afterword.judge.providers.offline import OfflineProvider
from afterword.runtime.execute import execute_job
from afterword.runtime.job import JobOptions
from afterword.state.keys import PARTITION_KEYS
from afterword.telemetry.metrics import Telemetry
from afterword.transports.base import FlowControl
from afterword.transports.files import FileSink, FileSource
from tests.support.inputs import generate_input_sequences, get_format_name, to_epoch_ms, write_files
from tests.support.rows import read_rows, to_multiset


def replay_inputs(inputs, chunk_bytes):
    """Return the multiset of each stream's rows, for `inputs` read from files in chunks of `chunk_bytes`."""
    job_settings, control = Settings(deadline_s=100, window_s=120, judge_sample_rate=0.7), FlowControl()
    with TemporaryDirectory() as directory_name, closing(FileSink(directory := Path(directory_name))) as sink:
        files = {format_name: [path] for format_name, path in write_files(directory, inputs).items()}
        options = JobOptions(
            settings=job_settings,
            config=load_config(job_settings),
            source=FileSource(files, to_epoch_ms(450), control, chunk_bytes),
            sink=sink,
            control=control,
            telemetry=Telemetry(),
        )
        execute_job(options, OfflineProvider(), directory / "state", timedelta(milliseconds=110))
        return {stream: to_multiset(rows) for stream, rows in read_rows(directory).items()}


@settings(max_examples=15)
@given(
    inputs=generate_input_sequences([f"{index:02x}" for index in range(8)], 150),
    random=st.randoms(use_true_random=True),
    chunk_bytes=st.sampled_from([1, 700, 5000]),
)
def test_rows_are_independent_of_order_redelivery_and_batch_size(inputs, random, chunk_bytes):
    redelivered = inputs + [
        record for record in inputs if get_format_name(record) != "outcomes" and random.random() < 0.3
    ]
    random.shuffle(redelivered)
    assert replay_inputs(redelivered, chunk_bytes) == replay_inputs(inputs, 1 << 20)


def test_each_partition_key_hashes_to_its_own_worker():
    # With a seed of 0, CPython hashes bytes as Bytewax hashes keys: SipHash-1-3 under a zero key.
    script = f"print([hash(key.encode() + b'\\xff') % 2**64 % 720720 for key in {PARTITION_KEYS}])"
    stdout = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "0"})
    assert stdout.decode().strip() == str(list(range(16)))
