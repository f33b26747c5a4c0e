"""`container`, with real Apptainer behind sshd. It runs under an unprivileged account."""

import http.server
import os
import re
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from tests.support.clusters import SiteFixture
from tests.support.servers import require_or_skip
from tests.support.servers.htcondor import get_or_create_account
from tests.support.servers.sshd import SshServer

APPTAINER_DIRECTORY = Path(os.environ.get("SITEPILOT_APPTAINER", "/var/tmp/apptainer")) / "bin"
SEARCH_PATH = f"/usr/bin:/bin:{APPTAINER_DIRECTORY}"


def build_image(directory, *programs):
    """Return an image with busybox, `programs` and the file /release, which the host lacks."""
    require_or_skip(shutil.which("apptainer", path=SEARCH_PATH) and shutil.which("busybox"), "Apptainer and busybox")
    root = directory / "root"
    (root / "bin").mkdir(parents=True)
    for program in map(shutil.which, ("busybox", *programs)):
        shutil.copy(program, root / "bin")
        for library in re.findall(r"/\S+", subprocess.run(["ldd", program], capture_output=True, text=True).stdout):
            (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, root / library[1:])
    for name in ("sh", "cat"):
        (root / "bin" / name).symlink_to("busybox")
    (root / "release").write_text("inside\n")
    subprocess.run(
        ["apptainer", "--silent", "build", directory / "tools.sif", root], check=True, env={"PATH": SEARCH_PATH}
    )
    return directory / "tools.sif"


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return build_image(tmp_path_factory.mktemp("image"), "bash")


@pytest.fixture
def site(harness):
    directory = harness.shared_directory / "site"
    # Test machines seldom let this account mount an image through FUSE.
    env = {"PATH": SEARCH_PATH, "APPTAINER_UNSQUASH": "1"}
    with SshServer(directory, env=env, user=None if os.getuid() else get_or_create_account().pw_name) as sshd:
        harness.sites.append(SiteFixture("site", "local", None, sshd, directory))
        yield harness.sites[0]


def test_local_image_sees_inputs_gpus_and_strict_shell(harness, site, image):
    shutil.copy(image, harness.work_directory)
    (harness.work_directory / "in").write_text("input\n")
    site.config["workdir"] += "/a b,c"
    command = 'cat /release in >out; echo "$CUDA_VISIBLE_DEVICES $SITEPILOT_TASK" >"$TMPDIR/x"; cat "$TMPDIR/x" >>out'
    harness.run_to_completion(
        {"name": "good", "command": command, "inputs": ["in"], "outputs": ["out"], "gpus": 1, "container": "tools.sif"},
        {"name": "strict", "command": "cat missing | cat; exit 0", "container": "tools.sif"},
        {"name": "status", "command": "exit 255", "container": "tools.sif"},
        retries=0,
        expected_exit_code=1,
    )

    assert (harness.work_directory / "out").read_text() == "inside\ninput\n0 good\n"
    attempts = harness.get_attempts()
    assert [(attempts[name][0]["exit_code"], attempts[name][0]["blame"]) for name in ("strict", "status")] == [
        (1, "task"),
        (255, "task"),
    ]
    assert "cat missing" in harness.get_explanation("strict")


def test_image_on_site_sees_site_inputs_from_local_scratch(harness, site, image):
    shutil.copy(image, site.sshd.home)
    site.config |= {"paths": {"data": str(harness.shared_directory / "data")}, "env": {"APPTAINER_NO_MOUNT": "tmp"}}
    for name in ("data/a b", "data/parts/1", "data/undeclared"):
        (path := harness.shared_directory / name).parent.mkdir(exist_ok=True)
        path.write_text(f"{name}\n")
    command = "cat {data}/'a b' {data}/parts/* >out; [ ! -e {data}/undeclared ]"
    keys = {"site_inputs": ["{data}/a b", "{data}/parts/*"], "outputs": ["out"], "local_scratch": True}
    harness.run_to_completion({"name": "t", "command": command, "container": "~/tools.sif"} | keys)
    assert (harness.work_directory / "out").read_text() == "data/a b\ndata/parts/1\n"


def test_image_without_bash_is_pulled_once(harness, site, tmp_path):
    image_path, downloads = build_image(tmp_path), []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def translate_path(self, path):
            downloads.extend([path] * (self.command == "GET"))
            return str(image_path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        container = f"http://127.0.0.1:{server.server_port}/tools.sif"
        group = {"name": "t", "command": "cat /release >out{n}", "sweep": {"n": [1, 2, 3]}, "outputs": ["out{n}"]}
        harness.run_to_completion(group | {"container": container})
        server.shutdown()

    assert [(harness.work_directory / f"out{number}").read_text() for number in "123"] == ["inside\n"] * 3
    assert len(downloads) == 1


def test_changed_container_makes_task_stale(harness, site, image):
    for name in ("old.sif", "new.sif"):
        shutil.copy(image, site.sshd.home / name)
    harness.run_to_completion({"name": "t", "command": "true", "container": "~/old.sif"})
    harness.write_run_file({"name": "t", "command": "true", "container": "~/new.sif"})
    harness.start_engine("resume", "run.toml")
    harness.wait_for_exit()
    assert len(harness.get_attempts()["t"]) == 2


def test_runtime_failure_is_attributed_to_site(harness, site):
    group = {"name": "t", "command": "true", "container": "/no/such.sif"}
    output = harness.run_to_completion(group, give_up_after="1s", expected_exit_code=3)
    assert "container: FATAL" in output
    assert {attempt["blame"] for attempt in harness.get_attempts()["t"]} <= {"site", "node", None}


def test_slow_runtime_failure_does_not_thaw_site(harness):
    runtime_path = harness.shared_directory / "apptainer"
    # The attempts end at different times, so that one is always running.
    delay_command = "sleep $((1 + ${SITEPILOT_TASK#t.}))"
    runtime_path.write_text(f"#!/bin/sh\n{delay_command}; echo 'FATAL: no loop device' >&2; exit 255\n")
    runtime_path.chmod(0o755)
    harness.add_local_site(setup=f"PATH={harness.shared_directory}:$PATH")
    group = {"name": "t", "command": "true", "sweep": {"n": [1, 2, 3]}, "container": "/tools.sif"}
    output = harness.run_to_completion(group, give_up_after="5s", retries=0, expected_exit_code=3)
    assert "container: FATAL: no loop device" in output
    assert "thawed" not in output


def test_check_tries_each_image_and_its_programs(harness, site, image):
    shutil.copy(image, harness.work_directory)
    harness.write_run_file(
        {"name": "sent", "command": "sort /release", "container": "tools.sif"},
        {"name": "absent", "command": "true", "container": "/no/such.sif"},
    )
    output = " ".join(harness.run("check", "run.toml", expected_exit_code=1).stdout.split())
    assert "ok container for sent: tools.sif starts" in output
    assert "for sent: the node has no program sort" in output
    assert re.search(r"failed container for absent: .*/no/such.sif", output)


def test_missing_local_image_is_rejected_at_load(cli):
    (cli.work_directory / "run.toml").write_text(
        '[[tasks]]\nname = "t"\ncommand = "true"\ncontainer = "ubuntu:24.04"\n'
    )
    assert "docker://NAME" in cli.run("run", "run.toml", expected_exit_code=2).stderr
