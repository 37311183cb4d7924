#!/bin/sh
# Runs every test that needs no root, first installing the packages that they need.
# With --portable first, it runs those that need no mount on the code that macOS uses. Other arguments go to `cargo test`.
set -eu
cd "$(dirname "$0")/.."

mount-scripts/packages.sh build-essential:cc git fuse3:fusermount3 tmux dash zsh busybox python3 procps:pgrep rsync \
    nats-server openssl lsof strace
if [ "${1:-}" = --portable ]; then
    shift
    exec cargo test --locked --no-default-features --features portable "$@"
fi
exec cargo test --locked --features relay "$@"
