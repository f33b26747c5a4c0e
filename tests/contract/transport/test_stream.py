import io
import random
import tarfile

import pytest

from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.transport.interface import ConnectionFailure
from sitepilot_engine.transport.stream import ScriptStream
from sitepilot_engine.transport.subprocess_channel import LocalTransport

RANDOM_DATA = random.Random(1).randbytes(3 << 20)


def test_stream_round_trips_tar_archive(transport, tmp_path):
    with ScriptStream(transport, f"tar -C {tmp_path} -xf -", 30) as stream:
        with tarfile.open(fileobj=stream, mode="w|") as tar:
            member = tarfile.TarInfo("data")
            member.size = len(RANDOM_DATA)
            tar.addfile(member, io.BytesIO(RANDOM_DATA))
        assert stream.finish().exit_code == 0
    with ScriptStream(transport, f"tar -C {tmp_path} -cf - data", 30) as stream:
        with tarfile.open(fileobj=stream, mode="r|") as tar:
            assert tar.extractfile(tar.next()).read() == RANDOM_DATA
        assert stream.finish().exit_code == 0


def test_large_output_does_not_block_write(transport):
    with ScriptStream(transport, "cat; echo done >&2; exit 3", 30) as stream:
        stream.write(RANDOM_DATA * 5)
        stream.end_input()
        prefix = bytearray(10)
        assert stream.readinto(prefix) == 10
        assert prefix + stream.read() == RANDOM_DATA * 5
        assert stream.finish() == CommandResult(3, b"", b"done\n")


def test_unread_input_is_discarded_and_not_executed(transport, tmp_path):
    with ScriptStream(transport, "echo disk full >&2; false", 30) as stream:
        stream.write(f": >{tmp_path}/ran\n".encode() * 100_000)
        assert stream.finish() == CommandResult(1, b"", b"disk full\n")
    assert not (tmp_path / "ran").exists()


def test_truncated_output_raises_connection_failure(transport):
    with ScriptStream(transport, "echo part; read -r _; kill -9 $$", 30) as stream:
        assert stream.read(5) == b"part\n"
        stream.end_input()
        with pytest.raises(ConnectionFailure):
            stream.read()
        with pytest.raises(ConnectionFailure):
            stream.finish()


def test_timeout_applies_to_idle_time():
    with ScriptStream(LocalTransport(), "for n in 1 2 3 4 5 6 7; do echo $n; sleep 0.2; done; sleep 300", 1) as stream:
        assert stream.read(14) == b"1\n2\n3\n4\n5\n6\n7\n"
        with pytest.raises(ConnectionFailure, match="timed out"):
            stream.read()


def test_stream_limits_buffered_stderr_and_stdout():
    with ScriptStream(LocalTransport(), "head -c 5000000 /dev/zero >&2; echo last >&2", 30) as stream:
        stderr = stream.finish().stderr
        assert stderr.endswith(b"last\n") and len(stderr) <= 1 << 20
    with (
        ScriptStream(LocalTransport(), "cat /dev/zero", 30) as stream,
        pytest.raises(ConnectionFailure, match="unread output"),
    ):
        stream.finish()
