"""A night of the four real agent programs. Their scripted model has each run `agent.sh` on the task that it was given."""

import json
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from night import HERE, Night
from plan import Part

sys.path.append(str(HERE / "../../tests/real-agents"))
from model import TOKENS_IN, Model, Move, Refusal
from programs import PROGRAMS

PROGRAM_OF_TOOL = {"Bash": "claude", "exec_command": "codex", "run_shell_command": "gemini", "bash": "copilot"}
MARKS_OF_TOOL_OUTPUT = ['"tool_use_id"', '"function_call_output"', '"functionResponse"', '"tool_call_id"']
# The lead and coder-1 keep Claude Code.
PROGRAM_OF_ROLE = {"coder-2": "codex", "coder-3": "gemini", "coder-4": "copilot", "QA": "codex"}


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from strings_in(inner)


class NightModel(Model):
    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.directory = directory
        self.lock = threading.Lock()
        self.requests = 0

    def next_move(self, request: str) -> Move:
        with self.lock:
            self.requests += 1
            if any(mark in request for mark in MARKS_OF_TOOL_OUTPUT):
                return Move()
            task = next(text for text in strings_in(json.loads(request)) if "Your worktree is on a branch" in text)
            file = self.directory / f"task-{self.requests}"
            file.write_text(task)
            with (self.directory / "bills").open("a") as bills:
                bills.write(f"{'lead' if 'You plan' in task else 'other'} {TOKENS_IN}\n")
        # Codex would otherwise go on after 10 s, and leave the command running.
        return Move(f"cat {file} | night-agent", {"yield_time_ms": 30_000})

    def refusal_for(self, shell_tool: str) -> Refusal | None:
        reset = int((self.directory / "limit").read_text())
        [program] = [it for it in PROGRAMS if it.name == PROGRAM_OF_TOOL[shell_tool]]
        return program.usage_limit(reset) if time.time() < reset else None


class RealNight(Night):
    def __init__(self, place: Path, plan: list[Part], check: list[str]) -> None:
        super().__init__(place, plan, check)
        (place / "bin/claude").unlink()
        self.model = NightModel(place / "model")
        # Some programs run commands in a login shell, which takes its PATH from here.
        files = {".profile": f"PATH={self.variables['PATH']}\n"}
        for program in PROGRAMS:
            self.variables |= {name: value.replace("URL", self.model.url) for name, value in program.variables.items()}
            files |= program.home_files
        # Only a subscription has a usage limit.
        self.variables["CLAUDE_CODE_OAUTH_TOKEN"] = self.variables.pop("ANTHROPIC_AUTH_TOKEN")
        for name, text in files.items():
            (place / "home" / name).parent.mkdir(parents=True, exist_ok=True)
            (place / "home" / name).write_text(text.replace("URL", self.model.url))

    def make_swarm(self) -> None:
        super().make_swarm()
        with self.settings.open("a") as settings:
            settings.writelines(f'\n[roles.{role}]\nagent = "{name}"\n' for role, name in PROGRAM_OF_ROLE.items())

    def billed_tokens(self) -> int:
        return self.model.requests * TOKENS_IN

    def close(self) -> None:
        super().close()
        self.model.server.shutdown()
