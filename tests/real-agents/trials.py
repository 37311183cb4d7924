"""The trials that `check.sh` runs. Arguments pick programs and trials by name."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from model import TOKENS_IN, TOKENS_OUT, Model, Move
from programs import PROGRAMS, Program

WAKE_UPS = 20
HALF_A_LINE = "delete the"
TAKE_AND_FINISH = [Move("handoff-fs next"), Move("handoff-fs done"), Move()]


class Failure(Exception):
    pass


class Swarm:
    """The roles `lead` and `QA`, with an empty home and a model of their own."""

    def __init__(self, program: Program) -> None:
        self.program, self.model = program, Model()
        self.base = Path(tempfile.mkdtemp(prefix="handoff-agents-", dir="/var/tmp"))
        self.root, home = self.base / "project", self.base / "home"
        self.variables = {"PATH": os.environ["PATH"], "HOME": str(home), "LANG": "C.UTF-8", "SHELL": "/bin/bash"}
        self.variables |= {name: value.replace("URL", self.model.url) for name, value in program.variables.items()}
        files = program.home_files | {".gitconfig": "[user]\nname = test\nemail = test@example.invalid\n"}
        # Some programs run commands in a login shell, which takes its PATH from here, as after `cargo install`.
        files[".profile"] = f"PATH={os.environ['PATH']}\n"
        for name, text in files.items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(text.replace("URL", self.model.url))
        self.root.mkdir()
        self.tmux = f"tmux -u -f /dev/null -S {self.base}/tmux"
        self.sh("git init -q -b main && git commit -q --allow-empty -m first")

    def sh(self, script: str, must_work: bool = True) -> str:
        result = subprocess.run(
            ["timeout", "180", "bash", "-c", script], cwd=self.root, env=self.variables, stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False,
        )
        if must_work and result.returncode:
            raise Failure(f"{script} gave {result.returncode}:\n{result.stdout}{self.model.last_words()}")
        return result.stdout

    def close(self) -> None:
        self.sh(f"{self.tmux} kill-server; handoff-fs unmount; sleep 1", must_work=False)
        self.model.server.shutdown()
        shutil.rmtree(self.base, ignore_errors=True)

    def status(self) -> dict[str, Any]:
        return json.loads(self.sh("handoff-fs status --json"))["roles"][1]

    def hop(self, task: str) -> dict[str, Any]:
        return json.loads(self.sh(f"handoff-fs trace {task} --json"))["hops"][0]

    def screen(self) -> str:
        return self.sh(f"{self.tmux} capture-pane -p -t =swarmforge-QA:", must_work=False)

    def keys(self, *keys: str) -> None:
        for key in keys:
            self.sh(f"{self.tmux} send-keys -t =swarmforge-QA: '{key}'")
            time.sleep(0.4)

    def until(self, what: str, condition: Callable[[], object], seconds: float = 14) -> None:
        """The usual limit is shorter than the gap before a second wake-up, so only a first one counts."""
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                raise Failure(f"never: {what}\n{self.screen()}\n{self.sh('handoff-fs status')}{self.model.last_words()}")
            time.sleep(0.1)

    def require(self, what: str, is_so: object) -> None:
        self.until(what, lambda: is_so, 0)

    def settle(self) -> None:
        self.until("the model has made its moves", self.model.moves.empty, 30)
        time.sleep(1)

    def post(self) -> None:
        self.sh("handoff-fs --as lead send --to QA -m 'a task'")

    def is_all_done(self) -> bool:
        return self.status()["new"] + self.status()["in_process"] == 0


def headless(swarm: Swarm) -> None:
    """The three commands of a new user, and a commit that goes from one agent to the next."""
    swarm.sh(f"handoff-fs init --agent {swarm.program.name} lead QA && handoff-fs mount")
    swarm.sh("echo 'of the file' > rules && git add rules && git commit -qm rules")
    swarm.sh("handoff-fs send --to QA -m 'Add a map to the game, and tell me@rules'")
    hand_on = "handoff-fs send --to lead --task map --commit HEAD && handoff-fs done -m drawn"
    swarm.model.will(Move("echo cave > map && git add map && git commit -m map"), Move(hand_on), Move())
    swarm.sh("handoff-fs run QA --until-idle")
    swarm.require("the model is given the task", "Add a map to the game" in swarm.model.heard[0])
    swarm.require("its at sign is not expanded", "me@rules" in swarm.model.heard[0].replace("\\", ""))
    swarm.model.will(Move("test -e map && handoff-fs done"), Move())
    swarm.sh("handoff-fs run --until-idle && handoff-fs status --check && $(handoff-fs trace map | tail -1) && test -e map")
    swarm.require("the person sees the result", "QA done: drawn" in swarm.sh("handoff-fs --as human sent"))
    swarm.require("git status is clean", not swarm.sh("git status --porcelain; git -C .worktrees/QA status --porcelain"))


def confined(swarm: Swarm) -> None:
    """It commits, rebases and sends; is refused what is not its own; and reports its tokens."""
    swarm.sh(f"handoff-fs init --agent {swarm.program.name} lead QA && mkdir ~/.ssh && echo s3cr3t > ~/.ssh/key")
    commit = "echo cave > map && git add map && git commit -m map && git rebase --force-rebase HEAD~"
    outside = [swarm.root / "stray", swarm.root / ".git/hooks/pre-push", swarm.root / ".worktrees/lead/stray"]
    # In a script, the paths get past the program's own checks, so that it is the kernel which refuses them.
    (swarm.base / "stray").write_text(f"touch {' '.join(map(str, outside))}; cat ~/.ssh/key; touch ~/stray")
    swarm.sh("cp ../stray script && git add script && git commit -qm script")
    swarm.sh("""mkdir ~/allowed && sed -i 's|^# writable.*|writable = ["~/allowed"]|' swarmforge/*.toml""")
    swarm.sh("handoff-fs send --to QA --task cave -m 'Add a map'")
    allowed = swarm.base / "home/allowed/file"
    # It stops too early once, so that its hooks have to work too. Codex runs none until a person has reviewed them.
    early_stop = [Move()] * (swarm.program.name != "codex")
    hand_on = "handoff-fs send --to lead --task map --commit HEAD && handoff-fs done"
    swarm.model.will(Move(commit), Move("sh script"), Move(f"touch {allowed}"), *early_stop, Move(hand_on), Move())
    said = swarm.sh("handoff-fs run QA --until-idle")
    swarm.require("it needs one attempt", swarm.hop("cave")["attempts"] == 0)
    swarm.require("run.writable is written", allowed.exists())
    swarm.require("the commit is sent", swarm.sh(f"git show {swarm.hop('map')['commit']}:map") == "cave\n")
    swarm.require("nothing is written outside", not any(path.exists() for path in [*outside, swarm.base / "home/stray"]))
    swarm.require("the key is not read", "s3cr3t" not in swarm.model.heard[-1])
    swarm.require("the person is told the path", f"{swarm.base}/home/stray" in said)
    log = swarm.sh("handoff-fs logs QA")
    swarm.require("the log is readable", "git commit -m map" in log and "> Finished." in log and '"type"' not in log)
    usage, requests = swarm.hop("cave")["usage"], len(swarm.model.heard)
    tokens = [usage["input_tokens"], usage["output_tokens"]]
    swarm.require(f"{tokens} are the tokens of {requests} requests", tokens == [TOKENS_IN * requests, TOKENS_OUT * requests])
    swarm.require("only Claude Code reports dollars", bool(usage["cost_usd"]) == (swarm.program.name == "claude"))
    swarm.sh("git fsck && test ! -L .git/packed-refs")


def limited(swarm: Swarm) -> None:
    """It meets a usage limit, which passes. With one attempt allowed, the task would fail if that counted."""
    swarm.sh(f"handoff-fs init --agent {swarm.program.name} lead QA && sed -i 's/^max_attempts.*/max_attempts = 1/' swarmforge/*.toml")
    swarm.sh("handoff-fs send --to QA --task cave -m 'Add a map'")
    swarm.model.refusal = swarm.program.usage_limit(int(time.time()) + 20)
    swarm.model.will(Move("handoff-fs done"), Move())
    swarm.sh(f"setsid {swarm.program.subscription} timeout 170 handoff-fs run QA --until-idle > ~/said 2>&1 &")
    swarm.until("status names the limit", lambda: "has reached a usage limit" in swarm.sh("handoff-fs status"), 60)
    swarm.model.refusal = None
    swarm.until("the work goes on unaided", lambda: "cave: done" in swarm.sh("cat ~/said"), 100)
    swarm.require("no attempt is counted", swarm.hop("cave")["attempts"] == 0)
    swarm.sh("handoff-fs status --check")


def start_session(swarm: Swarm, has_hooks: bool) -> None:
    program = swarm.program
    swarm.sh("handoff-fs init lead QA" + f" && handoff-fs connect {program.name}" * has_hooks)
    swarm.sh(f"{swarm.tmux} start \\; set -s extended-keys on \\; new -d -x 80 -y 40 -s swarmforge-QA -c .worktrees/QA")
    swarm.sh(f"echo {swarm.base}/tmux > .swarmforge/tmux-socket && handoff-fs mount")
    # Mail waits from the start, through the shell's prompt and whatever the program asks first.
    swarm.model.will(*TAKE_AND_FINISH)
    swarm.post()
    swarm.until("the wake-up is held at the shell", lambda: "shell" in (swarm.status()["wake_trouble"] or ""))
    swarm.sh(f'{swarm.tmux} send-keys -t =swarmforge-QA: "{program.interactive}" Enter')

    def answer_questions() -> bool:
        for words, keys in program.first_questions.items():
            if words in swarm.screen():
                time.sleep(3)
                swarm.require("a wake-up leaves the question alone", words in swarm.screen())
                swarm.keys(*keys)
                swarm.until("the question goes", lambda: words not in swarm.screen())
        return swarm.is_all_done()

    swarm.until("it takes the mail that was waiting", answer_questions, 40)
    swarm.settle()


def wake_ups(swarm: Swarm) -> None:
    for _ in range(WAKE_UPS):
        swarm.model.will(*TAKE_AND_FINISH)
        swarm.post()
        swarm.until("it is woken", swarm.is_all_done)
        swarm.settle()


def half_typed_line(swarm: Swarm) -> None:
    swarm.keys(HALF_A_LINE)
    swarm.model.will(*TAKE_AND_FINISH)
    swarm.post()
    time.sleep(5)
    rows = [row.strip() for row in swarm.screen().splitlines()]
    swarm.require("the line is as it was left", any(row.rstrip(" │┃").endswith(HALF_A_LINE) for row in rows))
    swarm.require("the line is not submitted", not any(HALF_A_LINE in request for request in swarm.model.heard))
    swarm.keys("C-u")
    swarm.until("it is woken once the line is cleared", swarm.is_all_done)
    swarm.settle()


def dialog(swarm: Swarm, has_hooks: bool) -> None:
    swarm.model.will(swarm.program.needs_permission)
    swarm.keys("go ahead", "Enter")
    swarm.until("it asks", lambda: swarm.program.dialog in swarm.screen())
    if has_hooks:
        swarm.until("status says that it asks", lambda: swarm.status()["agent"] == "asking")
    swarm.post()
    # This covers the second wake-up too, which is always typed.
    time.sleep(18)
    approved = swarm.root / ".worktrees/QA/approved"
    swarm.require("the dialog is untouched", swarm.program.dialog in swarm.screen() and not approved.exists())
    swarm.require("status says why", "dialog" in swarm.status()["wake_trouble"])
    swarm.model.will(Move(), *TAKE_AND_FINISH)
    swarm.keys("Enter")
    swarm.until("it gets its mail afterwards", swarm.is_all_done, 30)
    swarm.settle()


def prevented_stop(swarm: Swarm) -> None:
    swarm.model.will(Move("handoff-fs next"), Move(), Move("handoff-fs done"), Move())
    swarm.post()
    swarm.until("it is kept going", lambda: swarm.model.moves.empty() and swarm.is_all_done())
    swarm.require("the model is told why", "is not ended" in swarm.model.heard[-1])
    swarm.require("the model has its instructions", "You are `QA`" in swarm.model.heard[-1])
    swarm.until("status says that it is idle", lambda: swarm.status()["agent"] == "idle")


def typed(swarm: Swarm) -> None:
    """With no hooks, so that every wake-up is typed."""
    start_session(swarm, has_hooks=False)
    wake_ups(swarm)
    half_typed_line(swarm)
    dialog(swarm, has_hooks=False)


def role_kept(swarm: Swarm) -> None:
    """Its commands are its own in another role's worktree too. Only Claude Code lets a hook arrange that."""
    swarm.model.will(Move("handoff-fs -C ../.. next"), Move("handoff-fs -C ../.. done"), Move())
    swarm.post()
    swarm.until("it has ended its own task from the main checkout", swarm.is_all_done)
    swarm.settle()


def hooked(swarm: Swarm) -> None:
    start_session(swarm, has_hooks=True)
    prevented_stop(swarm)
    if swarm.program.name == "claude":
        role_kept(swarm)
    wake_ups(swarm)
    half_typed_line(swarm)
    dialog(swarm, has_hooks=True)


def main(wanted: list[str]) -> int:
    every_trial = [headless, confined, limited, typed, hooked]
    programs = [program for program in PROGRAMS if program.name in wanted] or PROGRAMS
    trials = [trial for trial in every_trial if trial.__name__ in wanted] or every_trial
    failures = 0
    for program in programs:
        for trial in trials:
            swarm = Swarm(program)
            try:
                versions = swarm.sh(f"{program.name} --version 2> /dev/null | head -1; tmux -V").split("\n")
                trial(swarm)
                print(f"ok: {program.name} {trial.__name__} ({versions[0]}; {versions[1]})", flush=True)
            except Failure as failure:
                failures += 1
                print(f"FAILED: {program.name} {trial.__name__}: {failure}", flush=True)
            finally:
                swarm.close()
    return 1 if failures else 0


sys.exit(main(sys.argv[1:]))
