#!/bin/bash
# Runs fsx and pjdfstest in outbox/tmp/, where files pass through.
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
# Several short runs, since fsx slows down as its own mappings pile up.
for seed in {1..10}; do
    "$suites/bin/fsx" -f "$scratch/fsx.toml" -N 10000 -S "$seed" -P "$scratch" "$plain/fsx"
done

here=$repository/tests/as-root
"$suites/bin/pjdfstest" -c "$here/pjdfstest.toml" -p "$plain" >"$scratch/results" 2>&1 || true
grep '^Summary' "$scratch/results" || fail "pjdfstest did not finish: $(tail "$scratch/results")"
if awk '$2 == "FAILED" { print $1 }' "$scratch/results" | grep -vEf "$here/pjdfstest-on-purpose.txt"; then
    fail "those cases should pass"
fi
echo "pjdfstest: every failure is on purpose"
