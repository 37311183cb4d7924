"""Finds the processes of one night by a variable in their environment, so that no other is ever signalled."""

import os
import signal
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Process:
    pid: int
    parent: int
    words: list[str]
    variables: dict[str, str]
    peak_kb: int

    @property
    def name(self) -> str:
        """`git`, `claude`, or for handoff-fs its subcommand."""
        names = [os.path.basename(word) for word in self.words[:2]]
        if names[0] == "handoff-fs":
            return next(word for word in self.words[1:] + ["handoff-fs"] if word[0] not in "-/")
        return names[-1] if names[0] in ("bash", "node") else names[0]

    def cpu_seconds(self) -> float:
        """Its own, without those of its children."""
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def kill(self) -> bool:
        """Returns whether the process was still there. The pidfd makes sure that its id has not been reused."""
        try:
            pidfd = os.pidfd_open(self.pid)
        except OSError:
            return False
        try:
            if not find(self.variables["NIGHT"], [self.pid]):
                return False
            signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            return True
        except ProcessLookupError:
            return False
        finally:
            os.close(pidfd)


def find(night: str, pids: Iterable[int] | None = None) -> list[Process]:
    found = []
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()) if pids is None else pids:
        directory = Path(f"/proc/{pid}")
        try:
            entries = os.fsdecode((directory / "environ").read_bytes()).split("\0")
            if f"NIGHT={night}" not in entries:
                continue
            words = [word for word in os.fsdecode((directory / "cmdline").read_bytes()).split("\0") if word]
            status = dict(line.split(":", 1) for line in (directory / "status").read_text().splitlines())
        except OSError:
            continue
        if words and "VmHWM" in status and int(status["Tgid"]) == pid:
            variables = dict(entry.split("=", 1) for entry in entries if "=" in entry)
            found.append(Process(pid, int(status["PPid"]), words, variables, int(status["VmHWM"].split()[0])))
    return found


def newest_pids() -> range:
    """git lives for a few milliseconds, which is less than a look at every process takes."""
    last = int(Path("/proc/loadavg").read_text().split()[-1])
    return range(last, max(1, last - 8), -1)
