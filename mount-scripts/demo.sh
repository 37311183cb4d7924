#!/bin/sh
# Builds handoff-fs and runs its demo, first installing the packages that it needs.
set -eu
cd "$(dirname "$0")/.."

mount-scripts/packages.sh build-essential:cc git fuse3:fusermount3
exec cargo run --release --locked -- demo
