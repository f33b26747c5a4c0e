# shellcheck shell=sh disable=SC2154
# Functions that site_io defines in each shell on a login node. SiteSession sets $sp_root.

# Creates the root with mode 0700 unless it exists, and changes to it.
sp_create_root() {
    mkdir -p "${sp_root%/*}" && { [ -d "$sp_root" ] || mkdir -m 700 "$sp_root"; } && cd "$sp_root" || return
}

# Fails unless 128 KiB can be written in the root. Even a full disk accepts a few blocks occasionally.
sp_probe_disk_space() {
    cd "$sp_root" || return
    head -c 131072 /dev/urandom >write-probe
    sp_probe_size=$(wc -c <write-probe) # not every `head` reports an error from close()
    rm -f write-probe
    [ "$sp_probe_size" -eq 131072 ]
}

# Sets $sp_fencing_token to the site's fencing token, or to the empty string.
sp_read_fencing_token() {
    sp_fencing_token=
    read -r sp_fencing_token <"$sp_root/stamp"
} 2>/dev/null

# VERIFIED_TOKEN ENGINE_ID NEW_TOKEN. Fails if another engine has replaced VERIFIED_TOKEN.
# Otherwise stores NEW_TOKEN, unless it is empty.
sp_renew_fencing_token() {
    sp_read_fencing_token
    case $sp_fencing_token in '' | "$1" | "$2"*) ;; *) return 1 ;; esac
    # An in-place write needs no free space. One that is lost at close() is repeated by the next call.
    [ -z "$3" ] || [ "$sp_fencing_token" = "$3" ] || echo "$3" 1<>"$sp_root/stamp" || :
} 2>/dev/null

# WORKER_FILENAME. Fails unless the root exists and its file server responds. Call after sp_read_fencing_token.
sp_is_root_readable() {
    # A look-up may be served from the cache. Reading the token, or else opening the worker, reaches the server.
    [ -e "$1" ] && { [ -n "$sp_fencing_token" ] || true 2>/dev/null <"$1"; }
}

# TIMEOUT_SECONDS SCRIPT. Runs SCRIPT in a new sh, with a timeout if the site has `timeout`.
sp_run_with_timeout() {
    if command -v timeout >/dev/null; then timeout -k 2 "$1" sh -c "$2"; else sh -c "$2"; fi
}

# INDEX COMMAND... Runs COMMAND and prints "@INDEX EXIT_CODE OUTPUT", with at most 200 bytes of output on one line.
sp_print_command_result() {
    sp_command_output=$(shift && "$@" 2>&1 </dev/null)
    sp_exit_code=$?
    # shellcheck disable=SC2086  # field splitting joins the lines
    printf '@%s %s %.200s\n' "$1" "$sp_exit_code" "$(set -f && echo $sp_command_output)"
}

# Prints the ancestors of the root that do not exist, deepest first.
sp_list_missing_ancestors() {
    sp_directory=$sp_root
    while sp_directory=${sp_directory%/*} && [ -n "$sp_directory" ] && [ ! -e "$sp_directory" ]; do
        printf '%s\n' "$sp_directory"
    done
}

# Prints the free space of the current directory's file system.
sp_print_free_kibibytes() {
    df -Pk . | sed -n 's/.* \([0-9][0-9]*\)  *[0-9]*% .*/\1/p'
}

# Prints the free inodes of the current directory's file system, or nothing if it has no fixed number of them.
sp_print_free_inodes() {
    LC_ALL=C df -Pi . 2>/dev/null |
        sed -n '1{/^Filesystem  *Inodes/!q;}; s/.* [1-9][0-9]*  *[0-9][0-9]*  *\([0-9][0-9]*\)  *[0-9]*% .*/\1/p'
}

# Prints the first conventional scratch directory that the user owns and can write.
sp_find_scratch_directory() (
    sp_find_programs sitepilot-no-such-program >/dev/null # imports the variables of a login shell
    user=$(id -un)
    for directory in "${SCRATCH-}" "${WORK-}" /scratch/"$user" /scratch/*/"$user" \
        /lustre/scratch/"$user" /gpfs/scratch/"$user"; do
        # shellcheck disable=SC3067  # every common sh has -O
        case $directory in /*) [ -d "$directory" ] && [ -w "$directory" ] && [ -O "$directory" ] &&
            printf %s "$directory" && break ;; esac
    done
)

# Removes the variables of the batch job that the engine runs in, which would otherwise describe its jobs and tasks.
# shellcheck disable=SC2046
sp_leave_enclosing_job() {
    [ -n "${SLURM_JOB_ID-}${PBS_JOBID-}${LSB_JOBID-}${SGE_JOB_SPOOL_DIR-}" ] || return 0
    unset NCPUS NSLOTS NHOSTS JOB_ID PE_HOSTFILE $(env |
        sed -n -E 's/^((SLURMD?|SRUN|PBS|LSB|PMIX?|SGE_(O|JOB|TASK))_[A-Za-z0-9_]*)=.*/\1/p' |
        grep -vE '^(SLURM_(CONF|JWT|CLUSTERS)|PBS_(CONF|SERVER|DEFAULT|EXEC|HOME)|LSB_DEFAULT|LSB_(CONF|SHARE)DIR)')
}

# NAME. Prints the variable's value, from a login shell if this one lacks it.
sp_print_variable() (
    eval "[ -n \"\${$1-}\" ]" || sp_find_programs sitepilot-no-such-program >/dev/null
    eval "printf %s \"\${$1-}\""
)
