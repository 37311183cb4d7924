# shellcheck shell=bash
# Sourced by each check here. It builds handoff-fs, and gives the check a scratch directory and a
# mount namespace of its own, so that nothing that it mounts is seen outside or outlives it.
set -euo pipefail

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

[ "$(id -u)" -eq 0 ] || fail "this check needs root"
repository=$(cd "$(dirname "$0")/../.." && pwd)
if [ -z "${IN_OWN_NAMESPACE:-}" ]; then
    "$repository/mount-scripts/packages.sh" build-essential:cc git fuse3:fusermount3
    cargo build --quiet --release --locked --features relay --manifest-path "$repository/Cargo.toml"
    IN_OWN_NAMESPACE=1 exec timeout --kill-after 30 3600 unshare --mount --propagation private bash "$0" "$@"
fi

scratch=$(mktemp -d -t handoff-check-XXXXXX)
disk=$scratch/disk
project=$disk/project
chmod 755 "$scratch"
install -D "${CARGO_TARGET_DIR:-$repository/target}/release/handoff-fs" "$scratch/bin/handoff-fs"
mkdir "$disk"
PATH=$scratch/bin:$PATH:/usr/sbin:/sbin
unset SWARMFORGE_ROLE
export LC_ALL=C GIT_CONFIG_GLOBAL=/dev/null
export GIT_{AUTHOR,COMMITTER}_NAME=check GIT_{AUTHOR,COMMITTER}_EMAIL=check@example.invalid

clean_up() {
    cd /
    jobs -p | xargs --no-run-if-empty kill 2>/dev/null || true
    handoff-fs -C "$project" unmount 2>/dev/null || true
    for dir in "$scratch"/*/; do umount --recursive --lazy "$dir" 2>/dev/null || true; done
    rm -rf --one-file-system "$scratch"
}
trap clean_up EXIT

# make_disk FILESYSTEM SIZE [DIR]: the image DIR.image, loop-mounted at DIR, which is $disk by default.
make_disk() {
    case $1 in
    ext4) "$repository/mount-scripts/packages.sh" e2fsprogs:mkfs.ext4 ;;
    xfs) "$repository/mount-scripts/packages.sh" xfsprogs:mkfs.xfs ;;
    btrfs) "$repository/mount-scripts/packages.sh" btrfs-progs:mkfs.btrfs ;;
    *) fail "the filesystem must be ext4, xfs or btrfs" ;;
    esac
    local dir=${3:-$disk}
    mkdir -p "$dir"
    truncate --size "$2" "$dir.image"
    "mkfs.$1" -q "$dir.image" >/dev/null
    mount -o loop "$dir.image" "$dir"
}

# cut_power DIR...: from this instant, nothing more reaches their images. It needs xfs_io.
cut_power() {
    local dir
    # Given several paths, xfs_io shuts down only the last.
    for dir; do xfs_io -x -c shutdown "$dir"; done
    for dir; do
        if touch "$dir/after-the-cut" 2>/dev/null; then fail "$dir can be written after its power was cut"; fi
    done
}

# restore_power DIR...: mounts each again, once its last user has gone. Dead mailbox mounts go, as in a reboot.
restore_power() {
    local dir deadline=$((SECONDS + 60))
    for dir; do
        until umount --recursive --no-canonicalize "$dir" 2>/dev/null; do
            ((SECONDS < deadline)) || fail "$dir is still in use"
            sleep 0.01
        done
        mount -o loop "$dir.image" "$dir"
    done
}

make_project() {
    git init -q -b main "$project"
    git -C "$project" commit -q --allow-empty -m first
    handoff-fs -C "$project" init coder QA cleaner >/dev/null
}

# mailbox ROLE
mailbox() {
    echo "$(awk -F '\t' -v role="$1" '$1 == role { print $3 }' "$project/.swarmforge/roles.tsv")/.swarmforge/handoffs"
}

# note TO MESSAGE: prints a draft.
note() {
    printf 'type: note\nto: %s\npriority: 50\nmessage: %s\n\nthe end\n' "$1" "$2"
}
