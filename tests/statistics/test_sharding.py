import os
import socket
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def start_check(device_count, *arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
    command = [sys.executable, "-m", "tests.statistics.sharding_checks", *arguments]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def assert_all_pass(*processes):
    try:
        for process in processes:
            _, stderr = process.communicate(timeout=600)
            assert process.returncode == 0, stderr
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("check", ["check_row_sharding", "check_batch_sharding"])
def test_sharded_fits_are_correct_and_transfer_no_rows(check):
    assert_all_pass(start_check(4, check))


def test_two_hosts_fit_their_rows_together():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    assert_all_pass(*(start_check(1, "check_multiple_hosts", address, process) for process in "01"))
