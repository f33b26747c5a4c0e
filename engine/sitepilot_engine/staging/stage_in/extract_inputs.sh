# shellcheck shell=sh disable=SC2154
# Stores uploaded inputs on a site. The caller sets $sp_root.

# Fails unless the files $2... hold $1 bytes in all.
check_total_size() {
    expected_size=$1
    shift
    # shellcheck disable=SC2046  # splits the total from its label
    set -- $(wc -c "$@" /dev/null | tail -n 1)
    [ "$1" = "$expected_size" ]
}

# Runs the size checks in "complete", whose last line sets $is_verified. Only GNU tar reports an error from close(),
# which is where NFS reports a full quota.
verify_bundle() (
    is_verified=false
    # shellcheck source=/dev/null
    cd "$1" && [ -e complete ] && . ./complete && $is_verified && return
    echo "the uploaded files are truncated; the disk or quota may be full" >&2
    return 1
)

# Extracts stdin as the bundle $1. tar accepts an archive that is truncated between two
# members, so the last member, "complete", is required.
extract_bundle() {
    trap '' PIPE
    umask 077
    bundle=$sp_root/$1
    incoming=$sp_root/inputs/incoming
    partial_bundle=$incoming/${1##*/}
    rm -rf "$incoming" 2>/dev/null
    # Busybox tar applies the umask despite -p. The bundle directory itself keeps mode 0700.
    mkdir -p "$partial_bundle" "${bundle%/*}" && (cd "$partial_bundle" && umask 022 && TAR_OPTIONS='' exec tar -xpof -)
    status=$?
    cat >/dev/null
    [ $status = 0 ] && verify_bundle "$partial_bundle" && mv "$partial_bundle" "$bundle" && return
    rm -rf "$partial_bundle"
    return 1
}
