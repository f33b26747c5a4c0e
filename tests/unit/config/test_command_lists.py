import pytest

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.errors import UsageError
from tests.support.catalogs import get_task_spec, list_task_parameters


@pytest.mark.parametrize(
    ("line", "expected_fix"),
    [
        ("#DISBATCH BARRIER", "`after`"),
        ("  #disbatch barrier check", "`after`"),
        ("#DISBATCH PREFIX cd data;", "in full"),
        ("#DISBATCH REPEAT 100 ./simulate", "`sweep`"),
        ("#SBATCH --mem=4G", "`directives`"),
        ("#PBS -l walltime=1:00:00", "`directives`"),
        ("#$ -cwd", "`directives`"),
        ("#BSUB -n 4", "`directives`"),
        ("#SWARM -t 4 -g 20", "`directives`"),
        ("# flux: -N2", "`directives`"),
        ("# @ job_type = serial", "`directives`"),
        ("wait", "one line"),
    ],
)
def test_directive_is_rejected_with_line_number_and_fix(project, line, expected_fix):
    with pytest.raises(UsageError) as exception_info:
        Catalog.load([project.write_file("list.txt", f"echo 1\n\n{line}\necho 2\n")])
    assert f"list.txt: line 3 ({line.strip()})" in str(exception_info.value)
    assert expected_fix in str(exception_info.value)


@pytest.mark.parametrize(
    "comment",
    ["##SBATCH -n 4", "##DISBATCH BARRIER", "#sbatch -p gpu job.sh", "#STAR --runMode x", "#PBS is down", "#$HOME/run"],
)
def test_comment_that_resembles_a_directive_is_skipped(project, comment):
    catalog = Catalog.load([project.write_file("list.txt", f"{comment}\necho '#SBATCH -n 1'\n")])
    assert list_task_parameters(catalog, "line") == [{"command": "echo '#SBATCH -n 1'"}]


def test_command_list_runs_verbatim_in_start_directory(project):
    sites = "[sites.here]\napps.fit = '/opt/fit'\n[sites.far]\nhost = 'h'\n[sites.set]\nhost = 'h'\ndirectory = 'w'"
    files = [
        project.write_file("lists/a.txt", b"\xef\xbb\xbfecho {a} {{b}} 100%\r\n\r\n# no\r\nfit 'fit\r\n"),
        project.write_file("sites.toml", sites),
        project.write_file("b", "fit 1 | fit"),
    ]
    catalog = project.save_and_reopen(Catalog.load(files))
    commands = [get_task_spec(catalog, "line", number, "here").command for number in (1, 2, 3)]
    assert commands == ["echo {a} {{b}} 100%", "fit 'fit", "/opt/fit 1 | /opt/fit"]
    assert [get_task_spec(catalog, "line", 1, site).directory for site in catalog.plan.sites] == [
        str(project.path),
        "~",
        "~/w",
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.txt", b"\n# none\n", "has no commands"),
        ("a.txt", b"true\n\0", "line 2 contains a NUL"),
        ("a.txt", b"x" * (2 << 20), "line 1 is longer than the limit"),
        ("a.txt", "echo é".encode("utf-16"), "not UTF-8"),
        ("a.csv", b"a,b\n", "this is a table"),
        ("sites.xml", b"<config/>", "sitepilot import"),
    ],
    ids=range(6),
)
def test_load_rejects_file_that_is_not_a_command_list(project, name, content, expected_message):
    with pytest.raises(UsageError, match=f"^{name}: .*{expected_message}"):
        Catalog.load([project.write_file(name, content)])


@pytest.mark.parametrize(
    ("text", "line_number"),
    [("#!/bin/sh\ncd scratch\nrm *.tmp\n", 2), ("for n in 1 2; do\n  fit $n\ndone\n", 3), ("fit \\\n  --fast\n", 1)],
)
def test_shell_script_is_rejected_as_command_list(project, text, line_number):
    with pytest.raises(UsageError, match=f"job.sh: line {line_number} .* is part of a script"):
        Catalog.load([project.write_file("job.sh", text)])


def test_independent_commands_load_despite_shebang(project):
    assert (
        Catalog.load([project.write_file("all.sh", "#!/bin/sh\ncd a && fit\nN=2 fit\necho \\\\\n")]).count_tasks("line")
        == 3
    )
