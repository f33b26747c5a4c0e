"""The effect of the events that report on inputs, replicas and transfers."""

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.core import commands, events
from sitepilot_engine.core.run.recovery import create_state
from sitepilot_engine.core.scheduling.data_locality import count_input_bytes
from sitepilot_engine.core.state_machine import handle_event
from sitepilot_engine.core.status.site_diagnosis import diagnose_site
from sitepilot_engine.model.actions import OperatorSettings
from sitepilot_engine.model.reasons import render_message
from tests.support.catalogs import make_task_group
from tests.support.scripted_core import ScriptedCore, filter_commands


def test_deferred_task_waits_until_its_inputs_are_available():
    core = ScriptedCore(retries=0)
    core.submit_job()
    batch = core.send_events(events.AssignmentDeferred(1, "data.csv is missing"))
    assert (core.count_tasks(), core.site.used_slots) == ({"waiting": 1}, 0)
    assert "t.1 waits: data.csv is missing" in core.get_log()

    batch += core.send_events(events.InputsAvailable("other.csv is missing"), after_seconds=1)
    assert not filter_commands(batch, commands.AssignAttempt)

    batch = core.send_events(events.InputsAvailable("data.csv is missing"), after_seconds=1)
    assert len(filter_commands(batch, commands.AssignAttempt)) == 1
    assert core.count_tasks() == {"queued": 1}


def test_stall_alert_names_the_input_that_a_task_waits_for():
    core = ScriptedCore(give_up_after=100)
    core.submit_job()
    core.send_events(events.AssignmentDeferred(1, "an input is only on b, which is unreachable"))
    for _ in range(60):
        core.send_events(after_seconds=1)
    [alert] = core.get_log("alert")
    assert alert.startswith("t.1 waits: an input is only on b, which is unreachable; the run stops in")


def test_edited_input_raises_alert_and_stops_no_attempt():
    core = ScriptedCore()
    core.start_attempt()
    core.send_events(events.InputEdited("data.csv"))
    [alert] = core.get_log("alert")
    assert alert.startswith("data.csv has changed")
    assert core.count_tasks() == {"running": 1}


def test_site_diagnosis_shows_transfer_until_it_ends():
    core = ScriptedCore()
    core.submit_job()
    core.send_events(events.TransferProgressed("a", "upload", 1024, 4096))
    assert "uploading inputs, 1K of 4K" in render_message(diagnose_site(core.state, core.site).reason)
    core.send_events(events.TransferProgressed("a", "upload", 0, 0))
    assert "uploading" not in render_message(diagnose_site(core.state, core.site).reason)


def test_stored_outputs_count_for_the_tasks_that_read_them(tmp_path):
    sweep = {"i": [1, 2]}
    groups = [
        make_task_group(name="align", command="touch bam/{i}", sweep=sweep, site_outputs=["bam/{i}"]),
        make_task_group(name="check", command="touch qc/{i}", sweep=sweep, after=["align"], outputs=["qc/{i}"]),
        make_task_group(name="call", command="cat bam/{i}", sweep=sweep, after=["check"], inputs=["bam/{i}"]),
        make_task_group(name="merge", command="true", after=["call"], inputs=["bam", "qc"]),
    ]
    (tmp_path / "run.toml").write_text("[sites.a]\n[sites.b]\n" + "".join(groups))
    state = create_state(Catalog.load([tmp_path / "run.toml"]), 1, "sp-", OperatorSettings(), {})
    call, merge = state.groups["call"], state.groups["merge"]

    for location in (("a", "align", 1, 100), ("b", "align", 2, 50), ("b", "check", 1, 7)):
        handle_event(state, events.OutputsStored(*location), state.now)
    assert [count_input_bytes(call, index) for index in (0, 1)] == [{"a": 100}, {"b": 50}]
    assert count_input_bytes(merge, 0) == {"a": 100, "b": 57}
    handle_event(state, events.OutputsStored("b", "align", 1, 70), state.now)
    assert (count_input_bytes(call, 0), count_input_bytes(merge, 0)) == ({"b": 70}, {"b": 127})
