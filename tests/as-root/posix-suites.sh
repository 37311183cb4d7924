#!/bin/bash
# Runs fsx and pjdfstest in outbox/tmp/, where files pass through. `pjdfstest.toml` lists what fails on purpose.
# shellcheck source=tests/as-root/common.sh
. "$(dirname "$0")/common.sh"
suites=${CARGO_TARGET_DIR:-$repository/target}/suites

"$repository/mount-scripts/packages.sh" libacl1-dev
cargo install --quiet --locked --root "$suites" fsx@0.3.2 pjdfstest@0.2.2
make_disk ext4 1G
make_project
handoff-fs -C "$project" mount >/dev/null
plain=$(mailbox coder)/outbox/tmp

printf '[weights]\n' >"$scratch/fsx.toml"
printf '%s = 1\n' close_open posix_fallocate punch_hole sendfile posix_fadvise copy_file_range >>"$scratch/fsx.toml"
for seed in 1 2 3; do
    "$suites/bin/fsx" -f "$scratch/fsx.toml" -N 100000 -S $seed -P "$scratch" "$plain/fsx"
done
"$suites/bin/pjdfstest" -c "$repository/tests/as-root/pjdfstest.toml" -p "$plain"
