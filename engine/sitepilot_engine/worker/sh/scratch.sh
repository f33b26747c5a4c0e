# shellcheck shell=sh disable=SC2030,SC2031,SC2034,SC2154  # the worker's files and its settings share their variables
# `local_scratch`: the attempt runs beside its TMPDIR, and its declared files are copied to its directory afterwards.
#
# The link SLOT.scratch exists while a slot's directory has files to save. Its target's name is the attempt's id.

# Creates sp_work_directory. It is removed with the job's temporary directories at the latest.
sp_create_scratch() {
    sp_work_directory=$sp_tmpdir_root/s$sp_slot/$sp_attempt_id
    PATH=$sp_worker_path command mkdir -p "$sp_work_directory"
}

# Call after staging, so that a partly restored checkpoint is never saved.
sp_register_scratch() {
    PATH=$sp_worker_path command ln -sfn "$sp_work_directory" "$sp_temporary_directory/$sp_slot.scratch"
}

# Saves the outputs and the checkpoint of the slot's attempt, which has exited. Fails if they were not stored.
sp_release_scratch() {
    command cd "$sp_root" && (PATH=$sp_worker_path && sp_save_scratch "$sp_temporary_directory/$sp_slot.scratch" all)
    set -- $?
    sp_remove_tree "$sp_tmpdir_root/s$sp_slot"
    return "$1"
}

# Saves the checkpoints of the attempts that the job's end has interrupted, in parallel: the grace period is short.
sp_save_interrupted_scratch() (
    for sp_scratch_link in "$sp_temporary_directory"/*.scratch; do
        [ -L "$sp_scratch_link" ] || continue
        sp_save_scratch "$sp_scratch_link" checkpoint &
    done
    wait
)

# LINK all|checkpoint. Files are copied beside the attempt's directory first, so a kill leaves no partial checkpoint.
sp_save_scratch() (
    [ -L "$1" ] || return 0
    sp_scratch_path=$(readlink "$1") sp_outputs='' sp_output_patterns='' sp_checkpoint=''
    sp_attempt_id=${sp_scratch_path##*/}
    sp_attempt_path=$sp_root/attempts/$((sp_attempt_id / sp_shard_size))/$sp_attempt_id
    # shellcheck source=/dev/null
    command . "$sp_attempt_path.claim" && cd "$sp_scratch_path" || return
    [ "$2" = all ] || sp_outputs='' sp_output_patterns=''
    sp_remove_tree "$sp_attempt_path.saving"
    sp_copy_declared_files . && sp_commit_saved_files
    sp_save_status=$?
    sp_remove_tree "$sp_attempt_path.saving"
    rm -f "$1"
    sp_remove_tree "$sp_scratch_path"
    return $sp_save_status
)

# DIRECTORY. Copies its declared entries in batches, and searches its other subdirectories.
sp_copy_declared_files() (
    sp_directory=$1
    set --
    for sp_file in "$sp_directory"/* "$sp_directory"/.[!.]* "$sp_directory"/..?*; do
        if [ -e "$sp_file" ] && sp_is_declared "${sp_file#./}"; then
            set -- "$@" "$sp_file"
            [ $# -lt 100 ] || { sp_copy_files "$sp_directory" "$@" && set --; } || return
        elif [ -d "$sp_file" ] && [ ! -L "$sp_file" ]; then
            sp_copy_declared_files "$sp_file" || return
        fi
    done
    [ $# = 0 ] || sp_copy_files "$sp_directory" "$@"
)

# PATH
# shellcheck disable=SC2254
sp_is_declared() {
    sp_candidate=$1
    eval "set -- $sp_outputs $sp_checkpoint"
    for sp_output; do [ "$sp_candidate" != "$sp_output" ] || return 0; done
    eval "set -- $sp_output_patterns"
    for sp_output; do case $sp_candidate in $sp_output) return 0 ;; esac; done
    return 1
}

# DIRECTORY PATH...
sp_copy_files() {
    sp_destination=$sp_attempt_path.saving/$1
    shift
    mkdir -p "$sp_destination" && cp -RLp "$@" "$sp_destination"
}

sp_commit_saved_files() {
    for sp_file in "$sp_attempt_path.saving"/* "$sp_attempt_path.saving"/.[!.]* "$sp_attempt_path.saving"/..?*; do
        [ -e "$sp_file" ] || continue
        [ ! -d "$sp_attempt_path/${sp_file##*/}" ] || sp_remove_tree "$sp_attempt_path/${sp_file##*/}"
        mv -f "$sp_file" "$sp_attempt_path" || return
    done
}
