"""Actions are applied once, and a version mismatch on the control socket is reported."""

import fcntl
import json
import os
import socket
import sys
import tempfile
from typing import get_args

import msgspec

from sitepilot_engine.model.actions import Action, Pause
from sitepilot_engine.model.rpc_messages import CONTROL_PROTOCOL_VERSION, ApplyActionRequest, RpcRequest
from sitepilot_engine.store.run_directory import RunDirectory
from tests.compatibility.samples import SAMPLES_DIRECTORY, unpack_sample

ENGINE_KILLED_BEFORE_RESPONSE = """
import os, signal, sys
from sitepilot.cli.main import main
from sitepilot_engine.store.writer import StoreWriter

def save_and_exit(store, changes, *arguments, save=StoreWriter.save_changes):
    save(store, changes, *arguments)
    if any(entry.kind == "action" for entry in changes.log_entries):
        os.kill(os.getpid(), signal.SIGKILL)

StoreWriter.save_changes = save_and_exit
main(sys.argv[1:])
"""


def start_engine(cli):
    cli.write_blocking_config(task_count=1)
    engine = cli.start("run", "run.toml", "--run", "run")
    cli.wait_for_task_count("running", 1)
    return engine


def send_message(cli, message):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(RunDirectory(cli.work_directory / "run").read_last_lock_owner().socket_path)
        connection.sendall(msgspec.msgpack.encode(message))
        connection.shutdown(socket.SHUT_WR)
        return msgspec.msgpack.decode(connection.makefile("rb").read())


def count_actions(cli):
    database = RunDirectory(cli.work_directory / "run").open_database()
    [(action_count,)] = database.execute("SELECT count(*) FROM events WHERE kind = 'action'")
    database.close()
    return action_count


def test_action_is_not_repeated_when_engine_dies_before_responding(cli):
    default_command, cli.command = cli.command, [sys.executable, "-c", ENGINE_KILLED_BEFORE_RESPONSE]
    engine = start_engine(cli)
    cli.command = default_command
    cli.run("retries", "5")
    assert engine.wait() == -9
    assert count_actions(cli) == 1


def test_retransmitted_request_gets_first_response_and_has_no_effect(cli):
    start_engine(cli)
    message = {"version": CONTROL_PROTOCOL_VERSION, "request": ApplyActionRequest(Pause(True), "request-1")}
    first_response = send_message(cli, message)
    send_message(cli, {"version": CONTROL_PROTOCOL_VERSION, "request": ApplyActionRequest(Pause(False), "request-2")})
    assert send_message(cli, message) == first_response
    assert cli.run_json("status")["state"] == "running"


def test_engine_refuses_other_versions_and_unknown_requests(cli):
    start_engine(cli)
    protocol_1_message = {"type": "Act", "action": {"type": "Pause", "paused": True}}
    assert "this command uses 1" in send_message(cli, protocol_1_message)["refusal"]
    assert "this command uses 99" in send_message(cli, {"version": 99, "request": {"type": "New"}})["refusal"]
    assert (
        "cannot decode"
        in send_message(cli, {"version": CONTROL_PROTOCOL_VERSION, "request": {"type": "New"}})["refusal"]
    )
    assert count_actions(cli) == 0


def test_run_with_live_protocol_1_engine_is_readable_but_not_controlled_or_migrated(cli):
    unpack_sample(SAMPLES_DIRECTORY / "format-1", cli.work_directory)
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as socket_directory,
        socket.socket(socket.AF_UNIX) as listener,
        open(cli.work_directory / "run/lock", "w") as lock,
    ):
        listener.bind(socket_path := f"{socket_directory}/control")
        listener.listen()
        fcntl.flock(lock, fcntl.LOCK_EX)
        print(
            json.dumps({"pid": os.getpid(), "host": os.uname().nodename, "socket": socket_path}), file=lock, flush=True
        )
        assert "uses control protocol 1" in cli.run("pause", "--run", "run", expected_exit_code=2).stderr
        assert "is held by" in cli.run("resume", "--run", "run", expected_exit_code=2).stderr
        assert cli.run_json("status", "--run", "run")["state"] == "running"
        assert cli.run("logs", "fit.3", "--run", "run").stdout == "fitting slow\n"
    assert RunDirectory(cli.work_directory / "run").get_format_version() == 1


def test_message_tags_are_pinned():
    message_types = [*get_args(RpcRequest.__value__), *get_args(Action.__value__)]
    assert {message_type.__struct_config__.tag for message_type in message_types} >= {
        *("Act", "RunScript", "Watch", "Answer", "Login"),
        *("Freeze", "Thaw", "SetRetries", "SetSlots", "Pause", "Kill", "Retry", "Cancel"),
    }
