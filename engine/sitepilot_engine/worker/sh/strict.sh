# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# `strict_shell`: errexit, pipefail where the shell has it, and a record of the command that failed.
#
# An assignment sets sp_is_strict, and sp_wrapped_command if the command has pipelines (catalog/templates/pipelines.py).

# Call once in each slot.
# shellcheck disable=SC2016,SC3040,SC3045
sp_initialize_strict_shell() {
    sp_failure_file=$sp_temporary_directory/$sp_slot.failures sp_strict_options='set -e -o pipefail; ' sp_error_trap=''
    if [ -z "${BASH_VERSION-}" ]; then
        $sp_new_shell_command -c 'set -o pipefail' 2>/dev/null || sp_strict_options='set -e; '
        return
    fi
    # Subshells inherit the trap, so the first record with the task's exit status names the innermost failed command.
    printf -v sp_error_trap 'case $- in *e*) printf "%%s %%s\\0" $? "$BASH_COMMAND" >>%q ;; esac' "$sp_failure_file"
    printf -v sp_error_trap 'set -E; trap %q ERR; ' "$sp_error_trap"
}

# Sets sp_strict_prefix, to be run before sp_command, and selects the text of sp_command.
# @inline
sp_apply_strict_shell() {
    [ ! -s "$sp_failure_file" ] || : >"$sp_failure_file"
    case $sp_is_strict:$sp_command in
        :*) sp_strict_prefix='' ;;
        *[\;\&\|\(\`$sp_newline]*) sp_strict_prefix=$sp_strict_options$sp_error_trap ;;
        *) sp_strict_prefix=$sp_strict_options ;; # a trap costs a fork, and a single simple command needs no record
    esac
    [ -z "$sp_wrapped_command" ] || sp_select_wrapped_command
}

# Only in bash is `time` a reserved word, which may precede a wrapped stage.
sp_select_wrapped_command() {
    case ${BASH_VERSION:+bash}:$sp_strict_options$sp_command in
        :'set -e; '* | :*time[[:blank:]]*) ;;
        *) sp_command=$sp_wrapped_command ;;
    esac
}

# EXIT_STATUS. Prints the command that failed with it, as a line of the stderr tail. queries/explanations.py reads it.
sp_print_failed_command() {
    [ -s "$sp_failure_file" ] || return 0
    LC_ALL=C tr '\n\036\037\000' '   \n' <"$sp_failure_file" | LC_ALL=C sed -n "/^$1 /!d; /sp_command/d; s/^$1 //
        s/{ trap '[^']*' EXIT; ( //g; s/ ); *} *|/ |/g; s/^( \(.*\) )\$/\1/; s/^/sitepilot: failed command: /p; q" |
        LC_ALL=C cut -c 1-220 | LC_ALL=C tr '\n' '\037'
}
