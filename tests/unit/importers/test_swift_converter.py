import tomllib
from xml.sax.saxutils import escape, quoteattr

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.errors import UsageError
from sitepilot_engine.importers.swift.converter import convert_swift_files

FUZZ_SETTINGS = settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])


def make_pool(execution='provider="local"', handle="a", extra_xml="", **profiles):
    """Return a <pool> element. Each keyword in `profiles` has the form NAMESPACE_key."""
    for name, value in profiles.items():
        namespace, key = name.split("_", 1)
        extra_xml += f"<profile namespace={quoteattr(namespace)} key={quoteattr(key)}>{escape(value)}</profile>"
    return f"<pool handle={quoteattr(handle)}><execution {execution}/>{extra_xml}</pool>"


@pytest.fixture
def convert_files(tmp_path):
    def write_and_convert(xml=None, data=None, properties=None):
        texts = {"sites.xml": xml, "tc.data": data, "swift.properties": properties}
        files = [tmp_path / name for name, text in texts.items() if text is not None]
        for file in files:
            file.write_text(texts[file.name])
        return convert_swift_files(files)

    return write_and_convert


@pytest.fixture
def load_plan(tmp_path):
    def write_and_load(toml_text):
        (tmp_path / "out.toml").write_text(toml_text)
        return Catalog.load_sites([tmp_path / "out.toml"]).plan

    return write_and_load


@pytest.mark.parametrize(
    ("execution", "scheduler", "host"),
    [
        ('provider="local" url="localhost"', "local", ""),
        ('provider="ssh" url="me@login.example"', "local", "me@login.example"),
        ('provider="pbs" jobmanager="local:pbs" url="none"', "pbs", ""),
        ('provider="condor"', "htcondor", ""),
        ('provider="coaster" jobManager="ssh-cl:slurm" url="login.example"', "slurm", "login.example"),
        ('provider="coaster" jobmanager="local:pbs" url="localhost"', "pbs", ""),
        ('provider="coaster" jobmanager="gt2:gt2:pbs" url="gate.example"', "pbs", "gate.example"),
        ('provider="gt4" jobManager="PBS" url="https://gate.example:8443/wsrf"', "pbs", "gate.example"),
        ('provider="gt2" url="gate.example/jobmanager-condor"', "htcondor", "gate.example"),
    ],
)
def test_execution_element_sets_scheduler_and_host(convert_files, load_plan, execution, scheduler, host):
    toml_text = convert_files(make_pool(execution))
    site = load_plan(toml_text).sites["a"]
    assert (site.scheduler, site.host) == (scheduler, host)
    assert ("CHECK: this was a Globus gateway" in toml_text) == ("gt" in execution)


def test_jobmanager_element_is_converted_as_globus_gateway(convert_files, load_plan):
    xml = '<pool handle="a"><jobmanager universe="vanilla" url="gate.example/jobmanager-pbs" major="2"/></pool>'
    site = load_plan(convert_files(xml)).sites["a"]
    assert (site.scheduler, site.host) == ("pbs", "gate.example")


@pytest.mark.parametrize(("throttle", "slots"), [("0", 1), (".64", 65), ("0.0799", 9), ("0.07", 8), ("10.00", 1001)])
def test_job_throttle_converts_to_slots(convert_files, load_plan, throttle, slots):
    assert load_plan(convert_files(make_pool(karajan_jobThrottle=throttle))).sites["a"].slots == slots


def test_sites_transformations_and_properties_merge_into_one_file(convert_files, load_plan):
    profiles = {
        "GLOBUS_Queue": "short",
        "globus_project": "abc",
        "globus_MAXTIME": "3600",
        "globus_jobsPerNode": "16",
        "globus_maxWallTime": "10:00",
        "globus_slurm.qos": "low",
        "globus_lowOverAllocation": "100",
        "karajan_initialScore": "0",
        "env_Omp": "1",
    }
    extra_xml = "<workDirectory>/scratch/{env.USER}</workDirectory><scratch>/tmp/x</scratch>"
    cluster_pool = make_pool('provider="coaster" jobmanager="ssh:slurm" url="h"', "big one", extra_xml, **profiles)
    toml_text = convert_files(
        f'\ufeff\n<?xml version="1.0"?>\n<config xmlns="urn:swift">{cluster_pool}'
        f"<!-- {make_pool()} -->{make_pool(handle='b')}</config>",
        '# apps\nb\tfit  /opt/fit INSTALLED null GLOBUS::maxwalltime="2"\nc lost /bin/lost',
        "execution.retries=1\n! note\nLazy.Errors : false\nexecution.retries = \\\n 4\n"
        "throttle.score.job.factor 0.5\nsitedir.keep=true",
    )
    plan = load_plan(toml_text)
    cluster_site, local_site = plan.sites.values()
    assert (plan.policy.retries, plan.policy.keep_going, cluster_site.slots, local_site.apps) == (
        4,
        False,
        51,
        (("fit", "/opt/fit"),),
    )
    assert (cluster_site.name, cluster_site.queue, cluster_site.account, cluster_site.workdir) == (
        "big-one",
        "short",
        "abc",
        "/scratch/{username}",
    )
    assert (cluster_site.max_walltime, cluster_site.node_cores, cluster_site.initial_score) == (3600, 16, 0.5)
    assert (cluster_site.directives, cluster_site.env) == (("--qos=low",), (("Omp", "1"),))
    comments = "\n".join(line for line in toml_text.splitlines() if line.startswith("#"))
    for expected_text in (
        '"10:00:00"',
        '"0:02:00"',
        "lowOverAllocation = 100",
        "/tmp/x",
        "/bin/lost",
        "sitedir.keep = true",
    ):
        assert expected_text in comments


def test_nonshared_condor_pool_disables_shared_files(convert_files, load_plan):
    xml = make_pool('provider="condor"', **{"globus_jobType": "nonshared", "globus_condor.+Group": '"g"'})
    site = load_plan(convert_files(xml)).sites["a"]
    assert (site.shared_files, site.directives) == (False, ('+Group = "g"',))


def test_duplicate_pool_handles_get_unique_names(convert_files, load_plan):
    assert list(load_plan(convert_files(make_pool() + make_pool())).sites) == ["a", "a-2"]


@pytest.mark.parametrize(
    ("files", "placeholder"),
    [
        ({"xml": make_pool(extra_xml="<workdirectory>_WORK_</workdirectory>")}, "_WORK_"),
        ({"xml": make_pool(extra_xml="<workdirectory>{env.SCRATCH}/w</workdirectory>")}, "_SCRATCH_"),
        ({"xml": make_pool('provider="ssh"')}, "_HOST_"),
        ({"xml": make_pool('provider="cobalt"')}, "_SCHEDULER_"),
        ({"data": "cluster fit /opt/fit"}, "_HOST_"),
    ],
)
def test_missing_value_becomes_placeholder_that_loader_rejects(convert_files, load_plan, files, placeholder):
    toml_text = convert_files(**files)
    assert f"FILL IN: replace {placeholder}" in toml_text
    with pytest.raises(UsageError, match=placeholder):
        load_plan(toml_text)


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"xml": "<config>\n<pool>\n</config>"}, "sites.xml: line 3: this is not valid XML"),
        ({"xml": "<config/>"}, "there is no <pool>"),
        ({"xml": '<!DOCTYPE a [<!ENTITY b "c">]><pool/>'}, "entities are not expanded"),
        ({"data": "\nsite fit"}, "tc.data: line 2"),
        ({"data": "# nothing"}, "nothing to import"),
    ],
)
def test_malformed_file_raises_usage_error(convert_files, files, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        convert_files(**files)


FRAGMENTS = [
    *"\n\t \"'\\#=:[]{}./-07é\x7f\x85",
    "nan",
    "1e9",
    "off",
    "{env.X}",
    "{username}",
    "\\ud800",
    "\\u0000",
    "a",
]
TEXT = st.lists(st.sampled_from(FRAGMENTS), max_size=5).map("".join)
KEYS = ["karajan_jobThrottle", "karajan_initialScore", "globus_queue", "globus_maxtime", "globus_maxwalltime"]
KEYS += ["globus_jobsPerNode", "globus_maxNodes", "globus_slurm.x", "env_A", "env_a b", "x_y"]


@settings(FUZZ_SETTINGS, max_examples=200)
@given(TEXT, TEXT, TEXT, st.dictionaries(st.sampled_from(KEYS), TEXT), TEXT, TEXT)
def test_fuzzed_import_loads_or_reports_unfilled_placeholder(
    convert_files, load_plan, handle, url, workdir, profiles, app, properties
):
    execution = f'provider="coaster" jobmanager="ssh:slurm" url={quoteattr("h" + url)}'
    xml = make_pool(execution, handle, f"<workdirectory>{escape(workdir)}</workdirectory>", **profiles) + make_pool()
    toml_text = convert_files(xml, "a p" + " /p".join([app.replace("\n", "")] * 2), "execution.retries=" + properties)
    assert len(tomllib.loads(toml_text)["sites"]) == 2
    if "FILL IN:" in toml_text:
        with pytest.raises(UsageError, match="unfilled placeholder"):
            load_plan(toml_text)
    else:
        assert len(load_plan(toml_text).sites) == 2
