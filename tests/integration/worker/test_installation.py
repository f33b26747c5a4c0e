"""Installing the worker script on a site."""

import subprocess

from sitepilot_engine.worker import protocol


def install_worker(directory):
    subprocess.run(
        ["sh"],
        input=f"{protocol.read_shell_source('login_node')}\n{protocol.build_worker_installation()}",
        text=True,
        cwd=directory,
        check=True,
    )
    return directory / protocol.get_worker_filename()


def test_changed_worker_is_installed_beside_the_earlier_one(tmp_path, monkeypatch):
    original_source, original_path = protocol.build_worker_script(), install_worker(tmp_path)
    monkeypatch.setattr(protocol, "build_worker_script", lambda: f"{original_source}# changed\n")
    monkeypatch.setattr(protocol, "get_worker_filename", protocol.get_worker_filename.__wrapped__)
    changed_path = install_worker(tmp_path)
    assert original_path.read_text() == original_source
    assert changed_path.read_text() == f"{original_source}# changed\n"


def test_intact_worker_is_kept_and_truncated_worker_is_repaired(tmp_path):
    worker_path = install_worker(tmp_path)
    original_inode = worker_path.stat().st_ino
    assert install_worker(tmp_path).stat().st_ino == original_inode
    worker_path.write_text(protocol.build_worker_script()[:100])
    assert install_worker(tmp_path).read_text() == protocol.build_worker_script()
