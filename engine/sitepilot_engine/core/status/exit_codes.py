"""The exit codes of `run`, `resume` and `wait`."""

from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.model.status import ExitCode


def get_exit_code(state: CoreState) -> ExitCode:
    match state.shutdown_reason:
        case "finished" if all(group.table.are_selected_tasks_done() for group in state.groups.values()):
            return ExitCode.ALL_DONE
        case "finished" | "stopped_on_failure":
            return ExitCode.TASKS_NOT_DONE
        case _:
            return ExitCode.WORK_REMAINING
