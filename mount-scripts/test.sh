#!/bin/sh
# Runs every test that needs no root, first installing the packages that they need.
# Arguments go to `cargo test`.
set -eu
cd "$(dirname "$0")/.."

mount-scripts/packages.sh build-essential:cc git fuse3:fusermount3 tmux dash zsh busybox python3 procps:pgrep rsync \
    nats-server openssl
exec cargo test --locked --features relay "$@"
