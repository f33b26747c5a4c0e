# shellcheck shell=sh
# Copies replicas into the directories of many attempts, on the login node. The current directory is the run's root.

# ATTEMPT/../../../STORE/./PATH... Copies each STORE/PATH to ATTEMPT/PATH, with two processes. Fails without GNU tar.
# The first tar reads the resolved path, and --transform drops its `/../../../STORE/.` from the member's name.
copy_into_attempts() {
    # A pipeline returns only its last command's status, so each side reports its failure on descriptor 3.
    failed=$({
        { TAR_OPTIONS=--no-unquote tar -cPf - --hard-dereference --transform 's,/\.\./.*/\./,/,' "$@" || echo read >&3; } |
            TAR_OPTIONS='' tar -xpof - || echo write >&3
    } 3>&1)
    [ -z "$failed" ]
}
