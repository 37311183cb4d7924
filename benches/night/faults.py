"""What goes wrong in a night. The seed fixes which faults come, and after how many attempts, but not what they hit."""

import os
import random
import time
from collections import Counter
from contextlib import suppress

import processes
from night import Night

KILLS = ["agent", "run", "daemon", "git", "git"]
AGENT_PROGRAMS = ("claude", "codex", "gemini", "copilot")
AGENT_ROLES = 6
SECONDS_OF_LIMIT = 3
SECONDS_OF_FULL_DISK = 2


class Faults:
    def __init__(self, night: Night, seed: int | None) -> None:
        """There is a kill for each five parts, and a limit and a full disk for each hundred. With no seed, nothing."""
        self.night = night
        self.rng = random.Random(seed)
        size = len(night.plan)
        kinds = KILLS * max(1, size // 25) + ["usage limit", "full disk"] * max(1, size // 100)
        attempts = 2 * sum(part.can_be_built for part in night.plan)
        self.due = [] if seed is None else sorted((self.rng.randrange(1, attempts), kind) for kind in kinds)
        self.made: Counter[str] = Counter()

    def make_next_if_due(self) -> None:
        bills = self.night.read_bills()
        if not self.due or len(bills) < self.due[0][0] or self.is_lead_at_risk():
            return
        _, kind = self.due.pop(0)
        time.sleep(self.rng.random() / 10)
        if self.make(kind):
            self.made[kind] += 1

    def most_attempts_killed(self) -> int:
        return self.made["agent"] + self.made["run"] * AGENT_ROLES

    def is_lead_at_risk(self) -> bool:
        """The lead loses one attempt at most, since the third would end the request before all its parts were sent."""
        if sum(bill.role == "lead" for bill in self.night.bills) >= 2:
            return any(process.variables.get("SWARMFORGE_ROLE") == "lead" for process in self.night.processes())
        return False

    def make(self, kind: str) -> bool:
        if kind == "usage limit":
            self.night.impose_limit(SECONDS_OF_LIMIT)
        elif kind == "full disk":
            self.fill_disk()
        else:
            return self.kill(kind)
        return True

    def kill(self, kind: str) -> bool:
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            found = processes.find(str(self.night.place), processes.newest_pids() if kind == "git" else None)
            targets = [process for process in found if process.name in (AGENT_PROGRAMS if kind == "agent" else [kind])]
            if targets and self.rng.choice(targets).kill():
                return True
        return False

    def fill_disk(self) -> None:
        """It keeps taking what the swarm frees."""
        filler = self.night.disk / "filler"
        deadline = time.monotonic() + SECONDS_OF_FULL_DISK
        with filler.open("wb") as file:
            while time.monotonic() < deadline:
                for size in (256 << 20, 16 << 20, 1 << 20, 64 << 10, 4 << 10):
                    with suppress(OSError):
                        while True:
                            os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, size)
                time.sleep(0.05)
        filler.unlink()
