"""The header, the status and `why` name the cause of a real run's failures."""

from tests.support.tui_driver import open_console

LOADER_ERROR = "solver: error while loading shared libraries: libmpi.so.40: cannot open shared object file"


async def test_active_run_leads_with_cause_and_names_keys(run_fixture):
    run_handle = run_fixture.start_run(f"""
        [policy]
        retries = 0
        [sites.one]
        slots = 1
        [[tasks]]
        name = "fit"
        command = "test {{n}} -lt 4 || sleep 600; echo '{LOADER_ERROR}' >&2; exit 127"
        sweep = {{ n = {{ from = 1, to = 9 }} }}
    """)
    async with open_console(run_handle, size=(80, 24)) as console:
        await console.wait_for_text(
            "3 of 3 ended tasks failed: exit 127: solver: error while loading", "Press 3 for the causes, and p to pause"
        )
    assert run_handle.explain_state().reason.startswith(f"3 of 3 ended tasks failed: exit 127: {LOADER_ERROR}")


def test_finished_run_names_most_frequent_cause(run_fixture):
    run_handle = run_fixture.run_to_completion("""
        [policy]
        retries = 0
        [[tasks]]
        name = "fit"
        command = "echo matrix {n} is {error} >&2; exit 4"
        sweep = { n = [1, 2], error = ["singular"] }
        [[tasks]]
        name = "other"
        command = "exit 5"
        [[tasks]]
        name = "plot"
        command = "true"
        after = ["fit"]
    """)
    expected = "The run finished with 3 failed, 1 skipped: for example, exit 4: matrix # is singular."
    assert run_handle.explain_state().reason == expected
    assert "tasks of fit did not succeed" in run_handle.get_status().groups["plot"].reason
