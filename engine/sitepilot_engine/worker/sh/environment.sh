# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# The variables and the TMPDIR that an attempt would have in a job of its own.

# Call before `setup`. Hides the worker's job array, and saves the job's values of the variables that attempts replace.
sp_capture_job_environment() {
    unset SITEPILOT_INDEX SLURM_ARRAY_JOB_ID SLURM_ARRAY_TASK_ID SLURM_ARRAY_TASK_COUNT SLURM_ARRAY_TASK_MIN \
        SLURM_ARRAY_TASK_MAX SLURM_ARRAY_TASK_STEP PBS_ARRAY_ID PBS_ARRAY_INDEX PBS_ARRAYID \
        SGE_TASK_ID SGE_TASK_FIRST SGE_TASK_LAST SGE_TASK_STEPSIZE LSB_JOBINDEX LSB_JOBINDEX_END LSB_JOBINDEX_STEP
    sp_job_tmpdir=${TMPDIR-} sp_directory_variables=''
    for sp_name in SLURM_SUBMIT_DIR PBS_O_WORKDIR PBS_O_INITDIR _CONDOR_JOB_IWD SGE_O_WORKDIR SGE_CWD_PATH LS_SUBCWD; do
        eval "[ -z \"\${$sp_name-}\" ]" ||
            eval "sp_directory_variables=\"\$sp_directory_variables $sp_name\" sp_job_$sp_name=\$$sp_name"
    done
}

# Call after `setup`. Sets sp_tmpdir_root and sp_directory_exports. A directory variable that the user changed is kept.
# shellcheck disable=SC2030
sp_configure_task_environment() {
    sp_directory_exports='' sp_tmpdir_root=$sp_temporary_directory
    for sp_name in $sp_directory_variables; do
        eval "[ \"\${$sp_name-}\" != \"\$sp_job_$sp_name\" ]" ||
            sp_directory_exports="$sp_directory_exports export $sp_name=\"\$PWD\";"
    done
    for sp_name in TMP TEMP TEMPDIR; do
        eval "[ \"\${$sp_name:-/}\" != \"\$sp_job_tmpdir\" ]" ||
            sp_directory_exports="$sp_directory_exports export $sp_name=\"\$TMPDIR\";"
    done
    [ "${TMPDIR:-$sp_job_tmpdir}" != "$sp_job_tmpdir" ] || return 0
    # The user chose another file system. sp_remove_tmpdir_root follows the link.
    case $TMPDIR in [!/]*) TMPDIR=$PWD/$TMPDIR ;; esac
    sp_tmpdir_root=$(PATH=$sp_worker_path && mkdir -p "$TMPDIR" && mktemp -d "$TMPDIR/sitepilot.XXXXXX") 2>/dev/null &&
        PATH=$sp_worker_path ln -s "$sp_tmpdir_root" "$sp_temporary_directory/tmpdir_root" ||
        sp_tmpdir_root=$sp_temporary_directory
}

# Call once in each slot. Removes what a killed slot with the same index left.
sp_initialize_tmpdirs() {
    sp_slot_tmpdir=$sp_tmpdir_root/t$sp_slot sp_tmpdir_index=0 sp_tmpdir=''
    [ ! -e "$sp_slot_tmpdir" ] || sp_remove_tree "$sp_slot_tmpdir"
}

# Exports a new TMPDIR. Its name is new too, in case the previous one could not be removed.
sp_create_tmpdir() {
    export TMPDIR="$sp_slot_tmpdir/$((sp_tmpdir_index += 1))"
    # shellcheck disable=SC2174  # the parent is inside a private directory
    PATH=$sp_worker_path command mkdir -p -m 700 "$TMPDIR" && sp_tmpdir=$TMPDIR
}

# Call once the attempt has no process. An empty TMPDIR serves the slot's next attempt, since `mkdir` costs a fork.
# @inline
sp_release_tmpdir() {
    sp_is_tmpdir_used=''
    for sp_file in "$sp_tmpdir"/* "$sp_tmpdir"/.*; do
        case $sp_file in */. | */..) continue ;; esac
        if [ -e "$sp_file" ] || [ -L "$sp_file" ]; then sp_is_tmpdir_used=1 && break; fi
    done
    if [ -n "$sp_is_tmpdir_used" ] || [ ! -r "$sp_tmpdir/." ] || [ ! -w "$sp_tmpdir" ]; then
        sp_remove_tree "$sp_tmpdir"
        sp_tmpdir=''
    fi
}

sp_remove_tmpdir_root() {
    [ ! -L "$sp_temporary_directory/tmpdir_root" ] ||
        sp_remove_tree "$(readlink "$sp_temporary_directory/tmpdir_root")"
}

# DIRECTORY. Read-only subdirectories are removed too. The watchdog has no sp_worker_path.
# shellcheck disable=SC2031
sp_remove_tree() {
    PATH=${sp_worker_path-$PATH} command rm -rf "$1" ||
        { PATH=${sp_worker_path-$PATH} command chmod -R u+rwx "$1"; PATH=${sp_worker_path-$PATH} command rm -rf "$1"; }
} 2>/dev/null
