import socket
import subprocess
import sys
from pathlib import Path

import pytest


def start(*arguments):
    command = [sys.executable, "-m", "tests.engine.on_devices", *map(str, arguments)]
    root = Path(__file__).parents[2]
    return subprocess.Popen(command, cwd=root, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def assert_pass(*processes):
    try:
        for process in processes:
            output, _ = process.communicate(timeout=300)
            assert process.returncode == 0 and "checked" in output, output
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["auto", "explicit", "manual"])
def test_four_devices(case):
    assert_pass(start(case))


@pytest.mark.slow
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    assert_pass(start("processes", port, 0), start("processes", port, 1))
