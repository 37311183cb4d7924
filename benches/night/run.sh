#!/bin/bash
# Runs seeded nights on a journaled ext4 image, and has an oracle judge each. It needs root. `run.sh --help` says more.
# shellcheck source=tests/as-root/common.sh
. "$(dirname "$0")/../../tests/as-root/common.sh"

"$repository/mount-scripts/packages.sh" python3 e2fsprogs:mkfs.ext4
python3 -B "$repository/benches/night/main.py" --scratch "$scratch" "$@"
