"""Finds and starts Google's Pub/Sub emulator."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.waiting import wait_until


def find_emulator_jar():
    """Return the path of the emulator's JAR file, or None if it or Java is not installed."""
    if not shutil.which("java"):
        return None
    if jar_path := os.environ.get("PUBSUB_EMULATOR_JAR"):
        return Path(jar_path)
    sdk_directories = [Path("/usr/lib/google-cloud-sdk"), Path.home() / "google-cloud-sdk"]
    if gcloud_path := shutil.which("gcloud"):
        sdk_directories.append(Path(gcloud_path).resolve().parents[1])
    pattern = "platform/pubsub-emulator/lib/*-all.jar"
    return next((path for directory in sdk_directories for path in directory.glob(pattern)), None)


def find_free_port():
    """Return a loopback TCP port that is not in use."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_emulator(jar_path, heap_gb=1):
    """Start the emulator, yield its `host:port` once it accepts connections, and kill it on exit."""
    port = find_free_port()
    command = ["java", f"-Xmx{heap_gb}g", "-jar", jar_path, "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: _is_port_open(port))
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def _is_port_open(port):
    """Return True if the loopback `port` accepts a connection."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
