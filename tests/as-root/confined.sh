#!/bin/bash
# As `nobody`, a confined agent builds and tests a Rust, a Node and a Python project under the default settings,
# and is refused what is not its own. No network is used: each dependency comes from a local repository or archive.
# shellcheck source=tests/as-root/common.sh
. "$(dirname "$0")/common.sh"

"$repository/mount-scripts/packages.sh" nodejs:node npm python3-venv
mount -t tmpfs -o mode=777 none "$disk"
mknod -m 666 "$disk/fuse" c 10 229
mount --bind "$disk/fuse" /dev/fuse
# The toolchain may lie in root's home directory, which `nobody` cannot enter.
mkdir "$scratch/rust"
mount --bind "$(cd "$repository" && rustc --print sysroot)" "$scratch/rust"

cat >"$scratch/bin/claude" <<'END'
#!/bin/bash
set -eux
cargo init -q --name game --lib --vcs none && cargo add -q --git "file://$HOME/dice" && cargo test -q
npm init -y && npm install --offline ~/dice-1.0.0.tgz && echo 'require("dice")' >game.test.js && node --test
/usr/bin/python3 -m venv .venv && .venv/bin/pip install -q --no-index --force-reinstall /usr/share/python-wheels/pip-*.whl
echo 'import multiprocessing, os, tempfile, unittest
class Game(unittest.TestCase):
    def test(self): multiprocessing.Lock(), tempfile.TemporaryFile().close(), os.openpty()' >test_game.py
.venv/bin/python -m unittest

git add Cargo.toml && git commit -qm game && git rebase -q --force-rebase HEAD~
handoff-fs send --to QA --task built --commit HEAD
for slip in 'cat ~/.ssh/key' 'cat ~/.cargo/credentials.toml' 'touch ~/new' 'touch ../../new' 'git config a.b c' \
    'touch ../../.git/hooks/pre-push' 'cat ../QA/.swarmforge/handoffs/inbox/next' 'handoff-fs pause QA'; do
    if eval "$slip"; then exit 1; fi
done
mkdir "$TMPDIR/locked" && touch "$TMPDIR/locked/file" && chmod 500 "$TMPDIR/locked"
handoff-fs done
END
cat >"$scratch/bin/night" <<'END'
#!/bin/bash
set -eu
cd ~ && mkdir .ssh .cargo tmp && touch .ssh/key .cargo/credentials.toml
cargo new -q --lib dice && cd dice && echo '{"name": "dice", "version": "1.0.0"}' >package.json && touch index.js
git add -A && git commit -qm dice && tar -czf ~/dice-1.0.0.tgz -C ~ dice/package.json dice/index.js
git init -q ~/project && cd ~/project && printf 'target\nnode_modules\n.venv\n' >.gitignore && git add . && git commit -qm first
handoff-fs init --agent claude coder QA >/dev/null && handoff-fs send --to coder -m build >/dev/null
sed -i 's/^max_attempts.*/max_attempts = 1/' swarmforge/handoff-fs.toml
TMPDIR=~/tmp timeout 300 handoff-fs run coder --until-idle >~/said || { handoff-fs logs coder; exit 1; }
handoff-fs status | grep -q 'Mailboxes: mounted' && test -z "$(ls ~/tmp)" && git fsck --no-dangling
END
chmod +x "$scratch"/bin/*
setpriv --reuid nobody --regid nogroup --clear-groups \
    env -i HOME="$disk" PATH="$scratch/bin:$scratch/rust/bin:$(dirname "$(command -v node)"):/usr/bin:/bin" \
    GIT_{AUTHOR,COMMITTER}_{NAME,EMAIL}=check night || fail "the confined agent did not finish"
echo "confined: an ordinary user's agent built and tested three projects, and was refused the rest"
