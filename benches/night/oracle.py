"""Judges a night that has ended. It reads git and the plain directories, and asks handoff-fs nothing."""

import hashlib
import json
import re
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from night import Failure, Night
from plan import Part

ENDED = ("inbox/completed", "inbox/moved", "failed", "sent")


@dataclass
class Mail:
    """One stored file. `report` is the text of its `.error`."""

    path: Path
    folder: str
    headers: dict[str, str]
    body: str
    report: str


@dataclass
class Verdict:
    landed: int
    failed: int
    # How many of the failed parts could have been built, had faults not used up the attempts at one.
    failed_by_faults: int
    # The parts whose attempts faults have used up.
    unlucky: set[str]
    handoffs: int
    tokens: int
    dollars: Decimal


def require(is_so: object, complaint: str) -> None:
    if not is_so:
        raise Failure(complaint)


def checkout_state(night: Night) -> dict[str, str]:
    """The person's HEAD, branch, index and files, without the swarm's own directories."""
    files = [path for path in night.root.glob("*") if path.name not in (".git", ".worktrees", ".swarmforge")]
    files += [below for path in files for below in path.rglob("*")]
    files += [night.root / ".git" / name for name in ("HEAD", "index", "logs/HEAD")]
    state = {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in files if path.is_file()}
    return state | {"main": night.run("git", "rev-parse", "main")}


def read_mail(night: Night) -> list[Mail]:
    stores = [*night.root.glob(".worktrees/*/.swarmforge/handoffs"), *night.root.glob(".git/**/.swarmforge/handoffs")]
    found = []
    for store in stores:
        for path in store.rglob("*.handoff"):
            head, _, body = path.read_text().partition("\n\n")
            headers = dict(line.split(": ", 1) for line in head.splitlines())
            report = Path(f"{path}.error")
            folder = str(path.parent.relative_to(store))
            found.append(Mail(path, folder, headers, body, report.read_text() if report.exists() else ""))
    return found


def check_branch(night: Night) -> set[str]:
    """Walks every commit that the branch has pointed at. Returns the names of the parts that have landed."""
    tips = night.run("git", "reflog", "show", "--format=%H", "swarm").split()[::-1]
    require(tips[-1] == night.run("git", "rev-parse", "swarm").strip(), "the reflog lacks the last landing")
    clone = night.place / "clone"
    night.run("git", "clone", "-q", "--shared", ".", clone)
    parts = {part.path: part for part in night.plan}
    landed: set[str] = set()
    before = night.run("git", "rev-parse", "main").strip()
    for tip in tips:
        night.run("git", "merge-base", "--is-ancestor", before, tip)
        night.run("git", "checkout", "-q", tip, where=clone)
        night.run(*night.check, where=clone)
        changed = set(night.run("git", "diff", "--name-only", before, tip).split()) - {"NEWS"}
        require(len(changed) == 1 and changed <= parts.keys(), f"{tip} lands {changed}, and not one part")
        part = parts[changed.pop()]
        require(part.name not in landed, f"{part.name} has landed twice")
        require(part.can_be_built and landed >= set(part.needs), f"{part.name} should not have landed at {tip}")
        require((clone / part.path).read_text() == part.text, f"{tip} has rejected work in {part.path}")
        landed.add(part.name)
        before = tip
    news = set(re.findall(r"Added (u\d+)", (clone / "NEWS").read_text()))
    require(news == {it.name for it in night.plan if it.kind == "conflicts"} & landed, "NEWS has the wrong lines")
    in_history = set(re.findall(r"u\d+", night.run("git", "log", "--format=%s", "--no-merges", "swarm")))
    require(in_history == landed, f"the history has commits of {in_history - landed}, which have not landed")
    night.run("git", "fsck", "--no-dangling")
    return landed


def check_failures(plan: list[Part], mail: list[Mail], landed: set[str]) -> None:
    still_open = [str(it.path) for it in mail if it.folder not in ENDED]
    require(not still_open, f"this mail has not ended: {still_open[:5]}")
    copies = [it for it in mail if it.folder in ("inbox/completed", "failed")]
    twice = [name for name, count in Counter(it.headers["id"] for it in copies).items() if count > 1]
    require(not twice, f"this mail was delivered twice: {twice[:5]}")
    asked = Counter(it.headers["task"] for it in copies if it.headers["from"] == "lead" and "re" not in it.headers)
    require(asked == Counter(part.name for part in plan), "the lead has not sent each part once")

    notices = {it.headers["re"]: it for it in copies if "notice.state" in it.headers}
    failed = [it for it in copies if it.folder == "failed"]
    for it in failed:
        require(it.report.strip(), f"{it.path} has no reason")
        # A notice causes no other. Its failure is told to the lead.
        if "notice.state" not in it.headers:
            notice = notices.get(it.headers["id"])
            require(notice and notice.headers["to"] == it.headers["from"], f"the sender has not heard of {it.path}")

    [request] = [it for it in copies if it.headers["from"] == "human"]
    require(request.folder == "inbox/completed", f"the request has failed: {request.report}")
    told = set(re.findall(r'AWAITED: "(u\d+)" ended badly: \S', json.loads(request.headers["deferred.results"])))
    not_landed = {part.name for part in plan} - landed
    require(not_landed <= told, f"the lead was not told why these have failed: {sorted(not_landed - told)[:5]}")
    out_of_attempts = {it.headers.get("task") for it in failed if "max_attempts" in it.report}
    # The last attempt may be killed just after it has handed its work on.
    require(told & landed <= out_of_attempts, f"the lead was told that these have failed: {sorted(told & landed)}")
    for part in plan:
        is_excused = not part.can_be_built or part.name in out_of_attempts or set(part.needs) & told
        reasons = [it.report for it in failed if it.headers.get("task") == part.name]
        require(part.name in landed or is_excused, f"{part.name} could have been built: {reasons[-1:]}")


def usage_stamps(mail: list[Mail]) -> list[dict[str, str]]:
    # Mail that has moved has its stamps in the old copy too.
    stamps = {(it.headers["id"], text) for it in mail for name, text in it.headers.items() if name.startswith("usage.")}
    return [dict(word.split("=") for word in text.split()[2:]) for _, text in stamps]


def check_each_bill(night: Night, stamps: list[dict[str, str]], most_killed: int) -> None:
    """Each bill of a stand-in has one stamp, unless a kill came between the bill and the stand-in's report of it."""
    stamped = Counter(int(stamp["input_tokens"]) for stamp in stamps)
    billed = Counter(bill.tokens for bill in night.read_bills())
    require(not stamped - billed, f"these tokens are stamped too often: {stamped - billed}")
    lost = billed - stamped
    require(lost.total() <= most_killed, f"more tokens are missing than the kills explain: {lost}")


def judge(night: Night, mail: list[Mail], evening: dict[str, str]) -> Verdict:
    left = [process.words for process in night.processes()]
    require(not left, f"these processes are left: {left}")
    require(str(night.root) not in Path("/proc/self/mounts").read_text(), "a mailbox is still mounted")
    require(checkout_state(night) == evening, "the person's checkout has changed")
    landed = check_branch(night)
    left = night.run("git", "branch", "--list", "handoff-fs-task-*").split()
    require(not left, f"these branches are left: {left}")
    check_failures(night.plan, mail, landed)
    stamps = usage_stamps(mail)
    return Verdict(
        landed=len(landed),
        failed=len(night.plan) - len(landed),
        failed_by_faults=sum(part.can_be_built for part in night.plan) - len(landed),
        unlucky={it.name for it in night.plan if it.can_be_built and it.name not in landed and landed >= set(it.needs)},
        handoffs=len({it.headers["id"] for it in mail}),
        tokens=sum(int(stamp["input_tokens"]) for stamp in stamps),
        dollars=sum((Decimal(stamp.get("cost_usd", 0)) for stamp in stamps), Decimal()),
    )
