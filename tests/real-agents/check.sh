#!/bin/bash
# Tries handoff-fs with the real agent programs, freshly installed from npm, against a scripted model.
# They run with no network but loopback, an empty home and dummy keys. This needs root, and Node.js 22 or later.
#
#   tests/real-agents/check.sh [PROGRAM...]
#   tests/real-agents/check.sh night [SEED...]    a night of 30 parts from benches/night/, with all four mixed
#
# It uses the tmux that is first on PATH. AGENTS_DIR keeps the install for another run.
set -euo pipefail
cd "$(dirname "$0")/../.."

cargo build --release --locked
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
agents=${AGENTS_DIR:-$scratch}
if [ ! -d "$agents/node_modules" ]; then
    npm install --prefix "$agents" @anthropic-ai/claude-code @openai/codex @google/gemini-cli @github/copilot
fi
path=$PWD/target/release:$agents/node_modules/.bin:$(dirname "$(command -v tmux)"):$(dirname "$(command -v node)")
script=(tests/real-agents/trials.py "$@")
if [ "${1:-}" = night ]; then
    script=(benches/night/main.py --real --parts 30 --scratch "$scratch" "${@:2}")
fi
unshare --net --mount env -i "PATH=$path:/usr/sbin:/usr/bin:/sbin:/bin" \
    sh -c 'ip link set lo up && exec python3 -B "$@"' sh "${script[@]}"
