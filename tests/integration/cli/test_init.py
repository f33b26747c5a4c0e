"""`init`, against real sshd and each scheduler."""

import tomllib

import pytest

from sitepilot_engine.config.user_sites import derive_site_name

EXISTING_CONTENT = (
    "# Mine.\r\n[policy]\r\nretries   = 5  # many\r\n\r\n[sites.lab]\r\nhost = '_HOST_'  # no newline at the end"
)


@pytest.fixture
def user_sites_path(harness, tmp_path):
    harness.env["XDG_CONFIG_HOME"] = str(tmp_path / "config")
    (tmp_path / "config/sitepilot").mkdir(parents=True)
    return tmp_path / "config/sitepilot/sites.toml"


def add_isolated_site(harness, kind, **options):
    """Add a site on which Slurm's client programs, unless `kind` is "slurm", cannot search for a controller."""
    site = harness.add_site(kind, **options)
    sshd_config_path = site.sshd.directory / "sshd_config"
    if kind != "slurm":
        site.sshd.stop()
        sshd_config_path.write_text(sshd_config_path.read_text().replace("SetEnv ", "SetEnv SLURM_CONF=/dev/null "))
        site.sshd.start()
    return site


def run_init(harness, site, *args, expected_exit_code=0):
    return harness.run(
        "init", "cluster", "--ssh-config", str(site.sshd.ssh_config), *args, expected_exit_code=expected_exit_code
    )


@pytest.mark.parametrize(
    ("kind", "expected_comment"),
    [
        ("local", "# No scheduler was found"),
        ("pbs", '# queue = "short"  # up to 10m'),
        ("slurm", '# queue = "main"  # up to 1h, the default'),
        ("htcondor", "# node_cores = 16"),
        ("gridengine", "# `memory` is requested as h_vmem, divided among the slots."),
    ],
)
def test_init_configures_site_for_first_run(harness, user_sites_path, kind, expected_comment):
    site = add_isolated_site(harness, kind)
    user_sites_path.parent.rmdir()
    assert "Ready: cluster." in run_init(harness, site).stdout
    assert tomllib.loads(user_sites_path.read_text())["sites"]["cluster"]["scheduler"] == kind
    assert expected_comment in user_sites_path.read_text()
    assert site.sshd.count_logins() == 1
    assert not list(site.sshd.home.iterdir())
    harness.assert_queues_empty()

    (harness.work_directory / "commands.txt").write_text("echo hello\n")
    directory_note = "the listed commands run in cluster:~ (the home directory)"
    assert directory_note in harness.run("run", "commands.txt", "--dry-run").stdout
    first_line, second_line, *_ = harness.run("run", "commands.txt").stdout.splitlines()
    assert "1 task on cluster" in first_line
    assert directory_note in second_line


def test_init_appends_site_once_and_preserves_content(harness, user_sites_path, tmp_path):
    site = add_isolated_site(harness, "local")
    (scratch := tmp_path / 'my "scratch"').mkdir()
    for profile in (".profile", ".bash_profile"):
        (site.sshd.home / profile).write_text(f"export SCRATCH='{scratch}'\n")
    (dotfile := tmp_path / "dotfile").write_bytes(EXISTING_CONTENT.encode())
    user_sites_path.symlink_to(dotfile)

    run_init(harness, site, "--name", "far", "--transport", "openssh")
    assert site.sshd.count_logins() == 1
    written_bytes = dotfile.read_bytes()
    assert written_bytes.startswith(EXISTING_CONTENT.encode())
    assert tomllib.loads(written_bytes.decode())["sites"]["far"]["workdir"] == f"{scratch}/sitepilot"
    assert not list(scratch.iterdir())

    assert "has the site far already" in run_init(harness, site).stdout
    assert "another host" in run_init(harness, site, "--name", "lab", expected_exit_code=2).stderr
    assert "another queue" in run_init(harness, site, "--queue", "long", expected_exit_code=2).stderr
    assert dotfile.read_bytes() == written_bytes


@pytest.mark.parametrize(
    ("text", "expected_message"), [("[sites", "not valid TOML"), ("sites = { lab = {} }", "Add this manually")]
)
def test_init_keeps_file_that_cannot_be_extended(harness, user_sites_path, text, expected_message):
    user_sites_path.write_text(text)
    assert expected_message in harness.run("init", "--scheduler", "local", expected_exit_code=2).stderr
    assert user_sites_path.read_text() == text


def test_init_adds_no_site_after_failed_login(harness, user_sites_path):
    site = harness.add_site("local")
    site.sshd.refuse_key()
    assert "Make sure that `ssh" in run_init(harness, site, expected_exit_code=1).stdout
    assert not user_sites_path.exists()


def test_init_detects_scheduler_that_is_down(harness, user_sites_path):
    site = add_isolated_site(harness, "pbs", real=False)
    site.server.stop()
    assert "Not ready" in run_init(harness, site, expected_exit_code=1).stdout
    assert 'scheduler = "pbs"' in user_sites_path.read_text()


def test_completion_lists_configured_sites_without_run(harness, user_sites_path):
    user_sites_path.write_text("[sites.midway]\n[sites.lab]\n")
    (harness.work_directory / "other.toml").write_text("[sites.mine]\n")
    for arguments, site_name in (("check --site m", "midway"), ("run other.toml --site m", "mine")):
        env = {"COMP_WORDS": f"sitepilot {arguments}", "COMP_CWORD": str(len(arguments.split()))}
        assert harness.run(_SITEPILOT_COMPLETE="bash_complete", **env).stdout == f"plain,{site_name}\n"


@pytest.mark.parametrize(
    ("host", "expected_name"),
    [("ada@login2.midway.example.edu", "midway"), ("login", "login"), ("192.0.2.7", "192-0-2-7"), ("", "here")],
)
def test_derive_site_name_uses_host_name(host, expected_name):
    assert derive_site_name(host) == expected_name


def test_init_refuses_queue_without_scheduler(harness, user_sites_path):
    site = add_isolated_site(harness, "local")
    assert "No scheduler was found" in run_init(harness, site, "--queue", "long", expected_exit_code=2).stderr
    assert not user_sites_path.exists()


@pytest.mark.parametrize(
    ("programs", "expected_cause"),
    [
        ("qsub qstat qdel qconf", "Grid Engine"),
        ("qsub qstat qdel partlist", "Cobalt"),
        ("bsub", "LSF"),
        ("flux", "Flux"),
        ("oarsub", "OAR"),
        ("qsub", "`qsub`"),
    ],
)
def test_init_never_configures_unsupported_scheduler_as_local(
    harness, user_sites_path, tmp_path, programs, expected_cause
):
    site = add_isolated_site(harness, "local")
    (program_directory := tmp_path / "scheduler-bin").mkdir()
    for program in programs.split():
        (program_directory / program).symlink_to("/bin/true")
    for profile in (".profile", ".bash_profile"):
        (site.sshd.home / profile).write_text(f"export PATH={program_directory}:$PATH\n")
    message = run_init(harness, site, expected_exit_code=2).stderr
    assert expected_cause in message
    assert "--scheduler local" in message
    assert not user_sites_path.exists()
    if expected_cause == "LSF":
        assert "Ready: cluster." in run_init(harness, site, "--scheduler", "local").stdout
