"""Sites whose submission rules differ from a scheduler's defaults."""

import tomllib

from tests.support.clusters import CALL_REAL_COMMAND, make_task_group


def test_pbs_request_is_repeated_without_select(harness):
    site = harness.add_site("pbs")
    refusal = "case $* in *select=*) echo 'qsub: use ncpus, not select' >&2; exit 32;; esac"
    site.record_calls("qsub", f"{refusal}; {CALL_REAL_COMMAND}")
    harness.run_to_completion(make_task_group(":", cores=2, memory="1G"), retries=0)

    harness.assert_each_ran_once(1)
    assert len(harness.get_attempts()["t"]) == 1
    assert "-l ncpus=2 -l mem=1024mb" in site.get_calls("qsub")[1]


def test_htcondor_input_directive_is_linked_into_task_directory(harness):
    site = harness.add_site("unshared")
    (site.directory / "large input").write_text("staged\n")
    site.config["directives"] = [f"transfer_input_files = {site.directory}/large input"]
    (harness.work_directory / "small").write_text("sent\n")
    harness.run_to_completion(make_task_group("cat 'large input' small >out", inputs=["small"], outputs=["out"]))

    assert (harness.work_directory / "out").read_text() == "staged\nsent\n"


REQUIRE_WALLTIME = f"case $* in *--time=*) {CALL_REAL_COMMAND};; *) echo 'sbatch: error: no time' >&2; exit 1;; esac"


def test_check_reports_missing_mandatory_walltime(harness):
    harness.add_site("slurm").wrap_command("sbatch", REQUIRE_WALLTIME)
    harness.write_run_file(make_task_group(":", name="open"), make_task_group(":", name="timed", walltime="10m"))
    output = " ".join(harness.run("check", "run.toml", expected_exit_code=1).stdout.split())

    assert "the job of open, which has no walltime, is refused: sbatch: error: no time" in output
    assert "timed" not in output
    harness.assert_queues_empty()


def test_init_records_walltime_if_it_is_mandatory(harness):
    site = harness.add_site("slurm")
    site.wrap_command("sbatch", REQUIRE_WALLTIME)
    assert initialize_site(harness, site)["max_walltime"] == "1h"


def test_init_selects_file_transfer_if_no_node_shares_files(harness):
    site = harness.add_site("htcondor")
    site.wrap_command("condor_status", f"{CALL_REAL_COMMAND} | sed 's/[^ ]*$/elsewhere/'")
    assert initialize_site(harness, site)["shared_files"] is False


def initialize_site(harness, site):
    """Run `init` for `site`, and return the table that it wrote."""
    harness.run("init", site.sshd.host, "--ssh-config", str(site.sshd.ssh_config))
    (sites_path,) = harness.home_directory.rglob("sites.toml")
    return tomllib.loads(sites_path.read_text())["sites"][site.sshd.host]


def test_htcondor_returns_large_input_only_from_output_directory(harness):
    site = harness.add_site("unshared")
    site.wrap_command(
        "tar", f'case "$1 $2" in "xf "*results.tar) real tf "$2" >>$SITE_DIR/members;; esac; {CALL_REAL_COMMAND}'
    )
    (harness.work_directory / "data").mkdir()
    for path in ("it's large", "data/kept"):
        (harness.work_directory / path).write_bytes(path.encode() * (2 << 20))
    harness.run_to_completion(
        make_task_group("cat it* | wc -c >data/size", inputs=["it's large", "data/kept"], outputs=["data/size"])
    )

    assert int((harness.work_directory / "data/size").read_text()) == 20 << 20
    names = {member.rpartition("/")[2] for member in site.read_wrapper_log("members")}
    assert names & {"it's large", "kept"} == {"kept"}
