"""The variant-calling pipeline in examples/, with the real bwa, samtools and bcftools."""

import shutil
import subprocess
import sys

from tests.support.documentation import REPOSITORY_ROOT
from tests.support.servers import require_or_skip
from tests.support.servers.sshd import SshServer
from tests.support.waiting import wait_until

EXAMPLE_DIRECTORY = REPOSITORY_ROOT / "examples/variants"
GENERATED_NAMES = (EXAMPLE_DIRECTORY / ".gitignore").read_text().replace("/", "").split()


def write_gated_program(cli, path):
    """Write a bcftools that blocks until the tasks are released, and from then on fails on the site "west"."""
    path.write_text(f"""#!/bin/sh
        touch "{path.parent}/$SITEPILOT_SITE.blocked"
        until [ -e {cli.release_file} ]; do sleep 0.1; done
        [ "$SITEPILOT_SITE" != west ] || {{ echo "cannot load libhts.so" >&2; exit 127; }}
        exec bcftools "$@"
    """)
    path.chmod(0o755)


def test_pipeline_matches_shell_loop_while_one_site_is_purged_and_the_other_breaks(cli, tmp_path):
    require_or_skip(all(map(shutil.which, ("bwa", "samtools", "bcftools"))), "bwa, samtools and bcftools")
    storage, loop_directory = tmp_path / "storage", tmp_path / "loop"
    for directory, site in ((cli.work_directory, "east"), (loop_directory, "west")):
        ignore = shutil.ignore_patterns(*GENERATED_NAMES)
        shutil.copytree(EXAMPLE_DIRECTORY, directory, dirs_exist_ok=True, ignore=ignore)
        subprocess.run([sys.executable, "generate_data.py", storage / site / "reads"], cwd=directory, check=True)
    subprocess.run(["./loop.sh", storage / "west/reads"], cwd=loop_directory, check=True, capture_output=True)
    write_gated_program(cli, program_path := storage / "bcftools")

    with SshServer(tmp_path / "sshd", env={"STORAGE": str(storage)}) as sshd:
        tables = (
            f"[sites.{site}]\n{sshd.site_toml}"
            f'workdir = "$STORAGE/{site}/work"\npaths.reads = "$STORAGE/{site}/reads"\n'
            f'apps.bcftools = "{program_path}"\n'
            for site in ("east", "west")
        )
        (cli.work_directory / "login.toml").write_text("".join(tables))
        engine = cli.start("run", "sites.toml", "login.toml", "pipeline.toml")
        wait_until(lambda: len(list(storage.glob("*.blocked"))) == 2 or engine.poll() is not None, 120)
        purged_paths = [path for path in storage.glob("east/work/*/*puts/**/*") if path.is_file()]
        for path in purged_paths:
            path.unlink()
        cli.release_tasks()
        output = engine.communicate(timeout=240)
    assert engine.returncode == 0, output

    result = (cli.work_directory / "cohort.vcf").read_text()
    assert result == (loop_directory / "cohort.vcf").read_text()
    assert result.count("\nchr1\t") == 30
    assert purged_paths
    assert cli.run_json("status")["sites"]["west"]["failed"] > 0
    assert not any((cli.work_directory / name).exists() for name in ("ref", "bam", "calls"))
