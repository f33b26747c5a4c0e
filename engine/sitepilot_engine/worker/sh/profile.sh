# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# Gives the setup shell the environment of a login shell.

# The files to read. With no user profile, bash's is the one that sshd would have it read.
sp_find_user_profile() {
    for sp_file in ${BASH_VERSION:+.bash_profile .bash_login} .profile ${BASH_VERSION:+.bashrc}; do
        [ ! -r "$HOME/$sp_file" ] || { echo "$HOME/$sp_file" && return; }
    done
}

# A profile that ends in `exec zsh -l` or `zsh; exit` must not end the setup shell. Its subshells are unaffected.
# shellcheck disable=SC2016,SC3028,SC3044
sp_begin_profile() {
    true >"$sp_temporary_directory/reading_profile"
    sp_profile_subshell=''
    # In POSIX mode, bash exits when a function is named after a special builtin.
    if [ -z "${BASH_VERSION-}" ] || [ -n "${POSIXLY_CORRECT+set}" ]; then
        alias exec=: exit=return
        return
    fi
    sp_profile_subshell=$BASH_SUBSHELL
    for sp_name in exec exit; do
        command eval "$sp_name"'() { [ $BASH_SUBSHELL = $sp_profile_subshell ] || builtin '"$sp_name"' "$@"; }'
    done
}

sp_end_profile() {
    if [ -n "$sp_profile_subshell" ]; then unset -f exec exit; else unalias exec exit; fi
    PATH=$sp_worker_path command rm -f "$sp_temporary_directory/reading_profile"
    # /etc/profile may discard the inherited PATH. That of the engine has entries that the user added after login.
    [ -z "$sp_inherits_engine_environment" ] || { PATH=$sp_worker_path:$PATH && return; }
    sp_remaining_entries=$PATH: sp_added_entries=''
    while [ -n "$sp_remaining_entries" ]; do
        sp_entry=${sp_remaining_entries%%:*} sp_remaining_entries=${sp_remaining_entries#*:}
        case :$sp_worker_path: in *:"$sp_entry":*) ;; *) sp_added_entries=$sp_added_entries$sp_entry: ;; esac
    done
    PATH=$sp_added_entries$sp_worker_path
}
