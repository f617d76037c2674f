import fcntl

import pytest

from agent.host import device_mapper, tools


def test_a_command_that_outlasts_its_time_out_is_ended_and_says_so():
    with pytest.raises(tools.ToolFailed, match=r"sleep 600 did not finish within 0\.1 s"):
        tools.run("sleep", "600", timeout=0.1)


def test_a_failed_command_quotes_its_errors():
    with pytest.raises(tools.ToolFailed, match="sh -c exited with 3: no such drive"):
        tools.run("sh", "-c", "echo no such drive. >&2; exit 3")


def test_a_call_to_the_device_mapper_lets_other_threads_run(tmp_path, monkeypatch):
    """Python gives up its global lock during an ioctl only if the buffer has at most 1,024 bytes."""
    (tmp_path / "mapper").mkdir()
    (tmp_path / "mapper/control").touch()
    sizes = []
    monkeypatch.setattr(fcntl, "ioctl", lambda descriptor, request, buffer: sizes.append(len(buffer)))
    device_mapper.call(device_mapper.REMOVE, 0, dev=str(tmp_path))
    assert 0 < max(sizes) <= 1024
