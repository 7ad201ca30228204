"""The handshake between processes, which run here as threads on loopback."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest

from afterword.config.file import load_config
from afterword.config.settings import Settings
from afterword.errors import AfterwordError
from afterword.runtime import handshake
from afterword.runtime.handshake import HandshakeRequest, describe_shared_settings, run_handshake
from afterword.runtime.job import JobOptions
from afterword.telemetry.metrics import Telemetry
from afterword.transports.base import FlowControl
from afterword.transports.files import FileSource
from tests.support.emulator import find_free_port
from tests.support.waiting import wait_until


@pytest.fixture
def build_options(tmp_path):
    """A function that returns the options of one process of two, with its own config file."""
    peers = ",".join(f"127.0.0.1:{find_free_port()}" for _ in range(2))

    def build(index, config_text="", **overrides):
        config_path = tmp_path / f"{index}.toml"
        config_path.write_text(config_text)
        settings, control = (
            Settings(peers=peers, process_index=index, config=config_path, **overrides),
            FlowControl(),
        )
        return JobOptions(
            settings=settings,
            config=load_config(settings),
            source=FileSource({"turns": []}, 0, control),
            sink=None,
            control=control,
            telemetry=Telemetry(),
            cluster=settings.get_cluster(),
            reload_config=partial(load_config, settings),
        )

    return build


@pytest.fixture
def mismatches(monkeypatch):
    """The mismatch warnings that have been logged."""
    messages = []
    monkeypatch.setattr(handshake._mismatch_log, "warning", messages.append)
    monkeypatch.setattr(handshake, "_MISMATCH_RETRY_S", 0.01)
    return messages


@contextmanager
def start_handshakes(all_options, fields_by_index=({}, {})):
    """Yield the future of each process's handshake, and shut the processes down afterwards."""
    with ThreadPoolExecutor(len(all_options)) as threads:
        requests = [
            HandshakeRequest(**{"index": index, "run_ids": (), "has_state": False} | fields)
            for index, fields in enumerate(fields_by_index)
        ]
        try:
            yield [
                threads.submit(run_handshake, *arguments)
                for arguments in zip(all_options, requests, strict=True)
            ]
        finally:
            for options in all_options:
                options.control.shutdown_event.set()


@pytest.mark.parametrize(
    "override",
    [
        {"judge_sample_salt": "other"},
        {"judge_sample_rate": 0.5},
        {"judge_sample_rates": "billing=0.1"},
        {"judge_one_turn": True},
        {"judge_model": "claude-haiku-4-5"},
        {"trace_timeout_s": 5},
        {"settle_s": 5},
        {"deadline_s": 90_000},
        {"baseline_release": "r1"},
        {"session_attribute": "conversation"},
        {"turns_subscription": "r2=turns"},
        {"topic_prefix": "other-"},
    ],
    ids=lambda override: next(iter(override)),
)
def test_a_setting_that_changes_rows_blocks_the_start(build_options, mismatches, override):
    with start_handshakes([build_options(0), build_options(1, **override)]) as futures:
        wait_until(lambda: mismatches)
        assert mismatches[0].startswith(f"AFTERWORD_{next(iter(override)).upper()} differs")
        assert not any(future.done() for future in futures)


@pytest.mark.parametrize(
    "config_text",
    [
        "[outcomes]\nhorizon_s = 60",
        "[outcomes]\nbad = ['reopened']",
        "[checks.latency]\nmax_ms = 1",
        "[redact]\norder = 'A-[0-9]+'",
        "[judge]\nsample_rate = 0.5",
    ],
)
@pytest.mark.parametrize("stale_index", [0, 1])
def test_a_different_config_file_blocks_the_start_until_the_edit_arrives(
    build_options, mismatches, config_text, stale_index
):
    all_options = [build_options(index, "" if index == stale_index else config_text) for index in range(2)]
    with start_handshakes(all_options) as futures:
        wait_until(lambda: mismatches)
        assert "AFTERWORD_CONFIG" in mismatches[0]
        all_options[stale_index].settings.config.write_text(config_text)
        results = [future.result(30) for future in futures]
    assert [options.config.source for options, _ in results] == [config_text.encode()] * 2
    assert results[0][1] == results[1][1]


def test_formatting_order_and_local_settings_may_differ(build_options, tmp_path):
    first = build_options(0, "[outcomes]\nbad = ['a']\nhorizon_s = 60", judge_sample_rates="a=1,b=0")
    second = build_options(
        1,
        '# A comment\r\n[outcomes]\r\nhorizon_s=60\r\nbad=["a"]\r\n',
        judge_sample_rates="b=0,a=1",
        state_dir=tmp_path,
        http_address="127.0.0.2:9464",
        console_token="secret",
    )
    assert describe_shared_settings(first) == describe_shared_settings(second)


@pytest.mark.parametrize(
    ("peer_fields", "message"),
    [
        ({"run_ids": ("1",), "has_state": True, "startup_error": "stop it cleanly"}, "stop it cleanly"),
        ({}, "the state directory of process 1 is empty"),
    ],
)
def test_one_process_that_cannot_start_is_refused_by_all(build_options, peer_fields, message):
    fields_by_index = [{"run_ids": ("1",), "has_state": True}, peer_fields]
    with start_handshakes([build_options(0), build_options(1)], fields_by_index) as futures:
        for future in futures:
            with pytest.raises(AfterwordError, match=message):
                future.result(30)


def test_no_run_starts_while_any_process_needs_a_migration(build_options):
    fields = {"run_ids": ("1",), "has_state": True}
    fields_by_index = [fields, fields | {"needs_migration": True}]
    with start_handshakes([build_options(0), build_options(1)], fields_by_index) as futures:
        responses = [future.result(30)[1] for future in futures]
    assert [(response.has_pending_migration, response.run_ids) for response in responses] == [(True, ())] * 2
