"""One sentence becomes a plan, which four builders, a reviewer and `land` carry out while things die."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

import oracle
from faults import Faults
from night import HERE, SENTENCE, TESTS, Failure, Night
from plan import make_plan
from real import RealNight

# A night in which no attempt starts and nothing lands for so long has stalled.
STALL_SECONDS = 180


class Stopwatch:
    def __init__(self) -> None:
        self.start = time.monotonic()
        self.cpu_at_start = busy_seconds()

    def describe(self, night: Night) -> str:
        """The CPU time is the whole machine's, since a swarm's processes are not our children."""
        to_ms_for_each_part = 1000 / len(night.plan)
        wall = (time.monotonic() - self.start) * to_ms_for_each_part
        cpu = (busy_seconds() - self.cpu_at_start) * to_ms_for_each_part
        own = [
            f"; {it.name} {it.cpu_seconds() * to_ms_for_each_part:.0f} ms of that, in at most {it.peak_kb / 1024:.0f} MB"
            for it in night.processes()
            if it.name in ("daemon", "run")
        ]
        return f"{wall:.0f} ms for each part, {cpu:.0f} ms of CPU{''.join(own)}"


def busy_seconds() -> float:
    user, nice, system, _idle, _iowait, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


@contextmanager
def new_night(options: argparse.Namespace, seed: int) -> Iterator[Night]:
    plan = make_plan(options.parts, seed, is_plain=options.plain)
    night = (RealNight if options.real else Night)(options.scratch / "night", plan, ["true"] if options.no_tests else TESTS)
    try:
        night.make_project()
        yield night
    except BaseException:
        if options.keep:
            night.run("handoff-fs", "down", may_fail=True)
            night.run("cp", "-a", night.root, night.place / "model", options.keep, may_fail=True)
        raise
    finally:
        night.close()


def sleep_through(night: Night, faults: Faults) -> None:
    """Sends the sentence, and makes faults until it has its outcome. Nobody steps in."""
    night.run("handoff-fs", "up")
    stopwatch = Stopwatch()
    night.run("handoff-fs", "send", "--to", "lead", "--task", "units", "-m", SENTENCE)
    person = subprocess.Popen(["handoff-fs", "sent", "--wait"], cwd=night.root, env=night.variables, stdout=subprocess.DEVNULL)
    reflog = night.root / ".git/logs/refs/heads/swarm"
    progress, progress_at = None, stopwatch.start
    while person.poll() is None:
        faults.make_next_if_due()
        now = (len(night.bills), reflog.exists() and reflog.stat().st_size)
        if now != progress:
            progress, progress_at = now, time.monotonic()
        elif time.monotonic() - progress_at > STALL_SECONDS:
            raise Failure(f"the night has stalled:\n{night.run('handoff-fs', 'status', may_fail=True)}")
        time.sleep(0.02)
    if faults.made:
        made = ", ".join(f"{count} {kind}" for kind, count in sorted(faults.made.items()))
        print(f"  {time.monotonic() - stopwatch.start:.0f} s, with these faults: {made}", flush=True)
    else:
        print(f"  handoff-fs: {stopwatch.describe(night)}", flush=True)
    # The lead's program still has to give its last report.
    while any(it.variables.get("HANDOFF_FS_ATTEMPT") for it in night.processes()):
        oracle.require(time.monotonic() - progress_at < STALL_SECONDS, "an attempt does not end")
        time.sleep(0.1)
    night.run("handoff-fs", "down")


def check_report(night: Night, verdict: oracle.Verdict) -> None:
    """What the person is told in the morning has to agree with the oracle, and to fit one screen."""
    report = json.loads(night.run("handoff-fs", "report", "--json"), parse_float=Decimal)
    told = (len(report["landed"]["tasks"]), report["usage"]["input_tokens"], report["usage"]["cost_usd"])
    oracle.require(told == (verdict.landed, verdict.tokens, verdict.dollars), f"`report` has {told}, against {verdict}")
    screen = night.run("handoff-fs", "report").splitlines()
    oracle.require(len(screen) <= 24 and max(map(len, screen)) <= 80, "\n".join(["`report` is too large:", *screen]))


def prove(night: Night, fault_seed: int | None) -> None:
    night.make_swarm()
    evening = oracle.checkout_state(night)
    faults = Faults(night, fault_seed)
    sleep_through(night, faults)
    mail = oracle.read_mail(night)
    verdict = oracle.judge(night, mail, evening)
    # Of the real programs, only Claude Code has reported what it used by the time that it is killed.
    if not isinstance(night, RealNight):
        oracle.check_each_bill(night, oracle.usage_stamps(mail), faults.most_attempts_killed())
    billed = night.billed_tokens()
    oracle.require(verdict.tokens <= billed, f"{verdict.tokens} tokens are stamped, and only {billed} billed")
    oracle.require(faults.made or verdict.tokens == billed, f"only {verdict.tokens} of {billed} tokens are stamped")
    check_report(night, verdict)
    print(
        f"  {verdict.landed} landed, {verdict.failed} failed ({verdict.failed_by_faults} through faults), "
        f"{verdict.handoffs} handoffs, {verdict.tokens / billed:.2%} of the tokens stamped",
        flush=True,
    )
    for line in (night.root / ".swarmforge/daemon/up.log").read_text().splitlines():
        if any(f" {name}: put back" in line or f" {name}: failed" in line for name in verdict.unlucky):
            print(f"    {line[:200]}", flush=True)


def time_bare_git(options: argparse.Namespace, seed: int, work: str) -> None:
    with new_night(options, seed) as night:
        stopwatch = Stopwatch()
        night.run("bash", HERE / "bare.sh", work, *night.check, limit=3600)
        print(f"  bare.sh {work}: {stopwatch.describe(night)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="run.sh", description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[1], help="one night for each")
    parser.add_argument("--parts", type=int, default=300)
    parser.add_argument("--plain", action="store_true", help="let every part be right at once")
    parser.add_argument("--bare", action="append", default=[], choices=["same", "least"], help="also time bare.sh")
    parser.add_argument("--no-faults", action="store_true", help="kill nothing, and impose nothing")
    parser.add_argument("--no-tests", action="store_true", help="use `true` as the check")
    parser.add_argument("--keep", type=Path, help="a directory for a copy of a night that fails")
    parser.add_argument("--real", action="store_true", help=argparse.SUPPRESS)  # For tests/real-agents/check.sh.
    parser.add_argument("--scratch", type=Path, required=True, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.bare and not options.plain:
        parser.error("--bare needs --plain")
    # Clean up after SIGTERM too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for seed in options.seeds:
        print(f"night {seed}, {options.parts} parts", flush=True)
        with new_night(options, seed) as night:
            prove(night, None if options.no_faults else seed)
        for work in options.bare:
            time_bare_git(options, seed, work)


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"FAILED: {failure}")
