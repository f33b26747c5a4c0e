# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# The slot's part of an attempt that has sp_uses_container. Its sp_command runs container_launcher.sh.

sp_prepare_container() {
    export SITEPILOT_SLOT_PATH="$sp_temporary_directory/$sp_slot" SITEPILOT_ROOT_PATH="$sp_root"
    : >"$SITEPILOT_SLOT_PATH.started" && printf '%s\n' "$sp_container_launcher" >"$SITEPILOT_SLOT_PATH.launcher"
}

# Unless a signal ended it, a launcher that never started the command has failed in the runtime.
sp_verify_container_start() {
    [ -s "$SITEPILOT_SLOT_PATH.started" ] || [ $((sp_exit_status > 128 && sp_exit_status < 255)) = 1 ] ||
        sp_cause=container sp_exit_status=$((sp_exit_status ? sp_exit_status : 1))
    unset SITEPILOT_SLOT_PATH SITEPILOT_ROOT_PATH
}
