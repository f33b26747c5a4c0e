# shellcheck shell=sh disable=SC2034,SC2154  # api/attempt_shell.py and the job's settings define the variables
# The start-up file of `sitepilot shell`. It follows profile.sh, and uses the settings that the attempt's worker read.

# shellcheck source=/dev/null
if [ -r "$sp_settings_path" ] && . "$sp_settings_path" && [ -n "${sp_has_settings-}" ]; then
    if [ -n "$sp_setup" ] || [ -z "$sp_inherits_engine_environment" ]; then
        sp_worker_path=$PATH sp_temporary_directory=$(mktemp -d)
        sp_begin_profile
        for sp_file in /etc/profile "$(sp_find_user_profile)"; do
            [ ! -r "$sp_file" ] || . "$sp_file"
        done </dev/null
        sp_end_profile
        rmdir "$sp_temporary_directory"
    fi
    sp_export_site_variables
    cd "$sp_root" && eval "$sp_setup" || echo "sitepilot: setup failed with exit $?" >&2
    set +eu
else
    echo "sitepilot: setup and env are not applied: $sp_settings_path is missing, or from an older version" >&2
fi
eval "$sp_task_exports"
if ! cd "$sp_work_directory" 2>/dev/null; then
    echo "sitepilot: $sp_work_directory no longer exists, so this shell starts in $sp_root" >&2
    cd "$sp_root" || exit 2
fi
PS1="($SITEPILOT_TASK) ${PS1-$ }"
