"""How real service processes treat the state directories that they find."""

import json
import shutil
import subprocess
from contextlib import closing

import pytest
from grpc import StatusCode

from afterword.transports.pubsub.publisher import Publisher
from tests.state.format_1 import Format1Fixture
from tests.support.command import COMMAND, build_environment, get_error_line
from tests.support.inputs import build_outcome, build_start, get_now_s
from tests.support.rows import filter_outcome_aggregates, get_final_aggregates, index_by_row_id
from tests.support.waiting import wait_until

ENTITY_KEYS = [f"{index:04x}" for index in range(64)]


@pytest.fixture
def create_waiting_state(fake, service):
    """Return a function that leaves `service` stopped, with an activation waiting for each entity key."""

    def create(process_count=1):
        service.set_process_count(process_count).set_up().start()
        service.publish([build_start(get_now_s(), key=key) for key in ENTITY_KEYS])
        wait_until(lambda: fake.count_unacked(service.get_resource_name("subscriptions", "traces")) == 0)
        service.stop()

    return create


def assert_all_join(service):
    """Start `service`, and wait until an outcome has joined each waiting activation."""
    service.publish([build_outcome(get_now_s(), key=key) for key in ENTITY_KEYS])
    service.start()
    service.wait_until(lambda rows: len(rows["joined"]) == len(ENTITY_KEYS))


def run_until_failure(service):
    """Start all processes of `service`, assert that each fails, and return the last line of each."""
    processes = [
        subprocess.Popen(
            [*COMMAND, "run"],
            env=build_environment(**service.settings | member),
            stderr=subprocess.PIPE,
            text=True,
        )
        for member in service.members
    ]
    lines = [process.communicate(timeout=60)[1].splitlines()[-1] for process in processes]
    assert [process.returncode for process in processes] == [1] * len(processes)
    return lines


def set_up_format_1_cluster(service, name):
    """Give `service` the two state directories and the settings of the fixture `name`, and return it."""
    fixture = Format1Fixture(name)
    fixture.extract_directories(service.directory)
    settings = fixture.settings | {"project": service.settings["project"], "judge_provider": "offline"}
    service.set_process_count(2).set_up(("traces", "turns", "otlp", "outcomes"), **settings)
    return fixture


def get_format_versions(service):
    return [
        json.loads((member["state_dir"] / "format.json").read_text())["version"] for member in service.members
    ]


def test_cluster_migrates_at_start_up_and_joins_its_waiting_activations(fake, service, client):
    fixture = set_up_format_1_cluster(service, "cluster-stopped")
    with closing(Publisher(client)) as publisher:
        for input_name, data, attributes in fixture.list_messages():
            topic = "afterword-redrive" if input_name == "redrive" else input_name
            publisher.publish(service.get_resource_name("topics", topic), [(data, attributes)])
        publisher.flush()
    expected = index_by_row_id(fixture.list_expected_rows("joined", ["resumed"]))
    service.start()
    rows = service.wait_until(lambda rows: index_by_row_id(rows["joined"]).keys() >= expected.keys())
    assert index_by_row_id(rows["joined"]) == expected
    service.stop()
    assert get_format_versions(service) == [2, 2]
    assert service.read_log().count("from format 1 to format 2") == 2


def test_no_process_migrates_if_one_was_not_stopped_cleanly(fake, service):
    set_up_format_1_cluster(service, "cluster-killed")
    manifest_path = service.members[0]["state_dir"] / "format.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"is_stopped": True}))
    for line in run_until_failure(service):
        assert "process 1 is in format 1 and was not stopped cleanly: start the previous release" in line
    assert get_format_versions(service) == [1, 1]


def test_label_scores_are_not_migrated_without_the_config_file(fake, service):
    set_up_format_1_cluster(service, "cluster-stopped")
    del service.settings["config"]
    assert any("set AFTERWORD_CONFIG" in line for line in run_until_failure(service))
    assert get_format_versions(service) == [1, 1]


def test_cluster_refuses_a_lost_directory_and_resumes_when_it_is_back(
    create_waiting_state, service, tmp_path
):
    create_waiting_state(2)
    (tmp_path / "state-1").rename(tmp_path / "lost")
    for line in run_until_failure(service):
        assert "directory of process 1 is empty, older or another cluster's" in line
    shutil.rmtree(tmp_path / "state-1")
    (tmp_path / "lost").rename(tmp_path / "state-1")
    assert_all_join(service)


def test_cluster_refuses_a_directory_from_the_previous_start(create_waiting_state, service, tmp_path):
    create_waiting_state(2)
    shutil.copytree(tmp_path / "state-0", tmp_path / "older")
    assert_all_join(service)
    service.stop()
    service.members[0]["state_dir"] = tmp_path / "older"
    assert all("directory of process 0 is empty, older" in line for line in run_until_failure(service))


def test_cluster_waits_until_all_processes_have_the_same_settings(fake, service):
    service.set_process_count(2).set_up().members[1]["deadline_s"] = 5000
    service.start()
    message = "AFTERWORD_DEADLINE_S differs between process 0 and process 1"
    service.wait_until(lambda _: service.read_log().count(message) == 2)
    service.processes[0].terminate()
    assert service.processes[0].wait() == 0
    service.members[0]["deadline_s"] = 5000
    service.restart_exited()
    service.publish([build_start(0), build_outcome(1)])
    service.wait_until(lambda rows: rows["joined"])


def test_process_that_waits_for_its_peer_can_be_stopped(fake, service):
    del service.set_process_count(2).set_up().members[1]
    service.start()
    service.wait_until(lambda _: "waiting for process 1" in service.read_log())
    service.stop()


def test_outdated_database_is_refused_before_anything_is_acked(create_waiting_state, service, fake, tmp_path):
    create_waiting_state()
    database_path = tmp_path / "state-0" / "rocksdb"
    shutil.copytree(database_path, tmp_path / "outdated")
    assert_all_join(service)
    service.stop()
    shutil.rmtree(database_path)
    (tmp_path / "outdated").rename(database_path)
    service.publish([build_start(get_now_s())])
    assert "the database and the snapshots don't match" in run_until_failure(service)[0]
    assert fake.count_unacked(service.get_resource_name("subscriptions", "traces")) == 1


def test_rescaled_cluster_resumes_and_a_savepoint_needs_a_clean_stop(create_waiting_state, service, tmp_path):
    create_waiting_state(2)
    service.rescale_through_savepoint(3, "rescaled", tmp_path / "first")
    assert_all_join(service)
    assert "another process is using" in get_error_line(service.run_command("savepoint", tmp_path / "second"))
    service.close()
    assert "not stopped cleanly" in get_error_line(service.run_command("savepoint", tmp_path / "second"))


def test_failing_process_reports_its_error_and_its_peer_reports_the_lost_connection(fake, service):
    fake.faults["Publish", "afterword-dead_letters"] = StatusCode.PERMISSION_DENIED
    service.set_process_count(2).set_up().publish([b"\xff"])
    lines = sorted(run_until_failure(service))
    assert "PERMISSION_DENIED" in lines[0]
    assert "lost the connection to a peer" in lines[1]


def test_subscription_can_be_retired(fake, service):
    service.set_up(("traces", "old", "outcomes"), traces_subscription="r1=old,r2=traces").start()
    service.publish([build_start(get_now_s(), key=key) for key in ENTITY_KEYS], traces="old")
    wait_until(lambda: fake.count_unacked(service.get_resource_name("subscriptions", "old")) == 0)
    service.stop()
    service.settings["traces_subscription"] = "r2=traces"
    assert_all_join(service)


def test_backup_is_restored_with_the_subscriptions_rewound(create_waiting_state, service, client, tmp_path):
    def count_judged(rows):
        windows = get_final_aggregates(filter_outcome_aggregates(rows["aggregates"])).values()
        return sum(window["judged"] for window in windows)

    create_waiting_state()
    service.run_successfully("savepoint", tmp_path / "backup")
    service.start()
    for judged_count, key in enumerate(("a1", "a2", "a3"), 1):
        service.publish([build_start(0, key=key), build_outcome(1, key=key)])
        service.wait_until(lambda rows, expected=judged_count: count_judged(rows) == expected)
    service.close()

    service.set_process_count(1, "new")
    assert "seek the input" in service.run_successfully("restore", tmp_path / "backup", "--rewound")
    for input_name in ("traces", "outcomes"):
        client.seek(service.get_resource_name("subscriptions", input_name), time={"seconds": 0})
    service.publish([build_start(0, key="a4"), build_outcome(1, key="a4")])
    service.start()
    rows = service.wait_until(lambda rows: count_judged(rows) == 4 and len(rows["joined"]) == 7)
    assert len(index_by_row_id(rows["joined"])) == 4
