#!/bin/sh
# Installs those of the named Debian or Ubuntu packages that this machine lacks.
# Each argument is PACKAGE, or PACKAGE:PROGRAM where the program has another name.
set -eu

is_installed() {
    PATH="$PATH:/usr/sbin:/sbin" command -v "${1#*:}" >/dev/null ||
        dpkg-query --show --showformat '${Status}' "${1%:*}" 2>/dev/null | grep -q 'ok installed'
}

missing=
for need in "$@"; do
    is_installed "$need" || missing="$missing ${need%:*}"
done
[ -n "$missing" ] || exit 0

if ! command -v apt-get >/dev/null; then
    echo "Install these with your package manager, then run this again:$missing" >&2
    exit 1
fi
as_root() {
    if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo "$@"; fi
}
echo "Installing:$missing" >&2
as_root apt-get update -qq >&2
# shellcheck disable=SC2086 # A list of words.
as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes $missing >&2
