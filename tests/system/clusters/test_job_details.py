"""The description, log and script of the elements of a job array, on real schedulers behind sshd."""

import re
from contextlib import closing
from functools import partial
from pathlib import Path

from sitepilot_engine.api.runs import open_run
from tests.support.clusters import WAIT_FOR_RELEASE_COMMAND, make_task_group, parametrize_schedulers
from tests.support.waiting import wait_until


@parametrize_schedulers("slurm", long=("pbs", "htcondor", "gridengine"))
def test_each_array_element_has_its_description_and_its_own_log(harness, kind):
    site = harness.add_site(kind)
    site.config["pack"] = False
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 2))
    harness.start_engine()
    harness.wait_for_task_count("running", 2)
    with closing(open_run(Path(harness.run_json("runs")[0]["run"]))) as run:
        inspector, jobs = run.get_inspector(), run.list_jobs()
        assert len(jobs) == 2
        for job in jobs:
            description, _, script = inspector.describe_job(f"{job.site}/{job.scheduler_id}")
            assert job.name in description.text
            assert script.text.startswith("#!/bin/sh")
        harness.release_tasks()
        harness.wait_for_exit()
        list_logs = partial(Path(site.config["workdir"]).glob, "*/jobs/0/*/log*")
        wait_until(lambda: len(list(list_logs())) >= 2)  # PBS delivers a log after its job's end
        for log_path in list_logs():
            log_path.write_text(f"marker:{log_path}\n")
        log_texts = [inspector.describe_attempt_job(task_id, None)[1].text for task_id in ("t.1", "t.2")]
    marker_sets = [set(re.findall(r"marker:.*", text)) for text in log_texts]
    assert all(marker_sets)
    assert set.isdisjoint(*marker_sets)
