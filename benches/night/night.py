"""The place of one night: a disk of its own with the project on it, a home directory, and the model's bills."""

import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import processes
from plan import Part

HERE = Path(__file__).parent
TESTS = [sys.executable, "-S", "test_units.py"]
SENTENCE = "Add every unit that WANTED.tsv lists"


class Failure(Exception):
    pass


@dataclass(frozen=True)
class Bill:
    role: str
    tokens: int


class Night:
    def __init__(self, place: Path, plan: list[Part], check: list[str]) -> None:
        self.place = place
        self.plan = plan
        self.check = check
        self.disk = place / "disk"
        self.root = self.disk / "project"
        self.settings = self.root / "swarmforge/handoff-fs.toml"
        self.variables = {
            "NIGHT": str(place),
            "HOME": str(place / "home"),
            "PATH": f"{place}/bin:{os.environ['PATH']}",
            "LANG": "C.UTF-8",
            "SHELL": "/bin/bash",
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        self.bills: list[Bill] = []
        for name in ("disk", "home", "bin", "model"):
            (place / name).mkdir(parents=True)
        (place / "home/.gitconfig").write_text("[user]\nname = night\nemail = night@example.invalid\n")
        (place / "model/limit").write_text("0\n")
        self.unread_bills = (place / "model/bills").open("a+")
        shutil.copy(HERE / "agent.sh", place / "bin/night-agent")
        shutil.copy(HERE / "claude.sh", place / "bin/claude")

    def make_project(self) -> None:
        image = self.place / "image"
        with image.open("w") as file:
            file.truncate((512 + len(self.plan)) << 20)
        self.run("mkfs.ext4", "-q", "-i", "4096", "-E", "lazy_itable_init=0,lazy_journal_init=0", image, where=self.place)
        self.run("mount", "-o", "loop", image, self.disk, where=self.place)
        shutil.copytree(HERE / "project", self.root)
        (self.root / "WANTED.tsv").write_text("".join(f"{part.row}\n" for part in self.plan))
        self.run("git", "init", "-q", "-b", "main")
        self.run("git", "add", "-A")
        self.run("git", "commit", "-qm", "Start")

    def make_swarm(self) -> None:
        """Apart from the two lines that are changed here, the settings are those that `init` writes."""
        self.run("handoff-fs", "init", "--agent", "claude", "--check", " ".join(self.check), "lead", "coder:4", "QA")
        text = self.settings.read_text().replace("[run]\n", f'[run]\nwritable = ["{self.place}/model"]\n')
        self.settings.write_text(text.replace("[tasks]\n", f"[tasks]\nmax_handoffs = {10 * len(self.plan)}\n"))
        # The person has gone to bed in the middle of something.
        (self.root / "staged").write_text("staged\n")
        self.run("git", "add", "staged")
        (self.root / "README.md").write_text("half a thought\n")
        (self.root / "untracked").write_text("untracked\n")

    def run(self, *words: str | Path, where: Path | None = None, may_fail: bool = False, limit: int = 300) -> str:
        result = subprocess.run(
            words, cwd=where or self.root, env=self.variables, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT, text=True, timeout=limit, check=False,
        )
        if result.returncode and not may_fail:
            raise Failure(f"{' '.join(map(str, words))} gave {result.returncode}:\n{result.stdout[-3000:]}")
        return result.stdout

    def read_bills(self) -> list[Bill]:
        """There is one for each attempt that has reached the model, so they also tell how far the night has come."""
        for line in self.unread_bills.readlines():
            role, tokens = line.split()
            self.bills.append(Bill(role, int(tokens)))
        return self.bills

    def billed_tokens(self) -> int:
        return sum(bill.tokens for bill in self.read_bills())

    def impose_limit(self, seconds: int) -> None:
        (self.place / "model/limit.new").write_text(f"{int(time.time()) + seconds}\n")
        (self.place / "model/limit.new").rename(self.place / "model/limit")

    def processes(self) -> list[processes.Process]:
        return processes.find(str(self.place))

    def close(self) -> None:
        if self.settings.exists():
            self.run("handoff-fs", "down", may_fail=True)
        for process in self.processes():
            process.kill()
        self.unread_bills.close()
        self.run("umount", "--recursive", "--lazy", self.disk, where=self.place, may_fail=True)
        shutil.rmtree(self.place, ignore_errors=True)
