"""The file operations of SwarmForge's versions with a task board, in their order. The first argument names one."""

import errno
import fcntl
import hashlib
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

ROWS = [row.split("\t") for row in Path(os.environ["PROJECT"], ".swarmforge/roles.tsv").read_text().splitlines()]
BOXES = {row[0]: Path(row[2], ".swarmforge/handoffs") for row in ROWS}
MAIN = BOXES["coder"]
PENDING, AUDITS = MAIN / "pending_approval", MAIN / "audit_pending"


def header(text: str, name: str) -> str:
    found = [line.split(": ", 1)[1] for line in text.split("\n\n")[0].split("\n") if line.startswith(f"{name}: ")]
    return found[0] if found else ""


def mail_in(folder: Path) -> list[Path]:
    return sorted(folder.rglob("*.handoff"))


def temporary(folder: Path, prefix: str, text: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(".tmp", prefix, folder)
    os.close(descriptor)
    Path(name).write_text(text)
    return Path(name)


def move(source: Path, target: Path) -> None:
    """As Java moves, also between two mounts."""
    target.parent.mkdir(exist_ok=True)
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        before = source.stat()
        with source.open("rb") as old, target.open("xb") as new:
            os.sendfile(new.fileno(), old.fileno(), 0, before.st_size)
            os.fchown(new.fileno(), before.st_uid, before.st_gid)
            os.fchmod(new.fileno(), before.st_mode)
            os.utime(new.fileno(), ns=(before.st_atime_ns, before.st_mtime_ns))
        source.unlink()


def restamp(file: Path, name: str, value: str = "2026-09-15T14:06:00Z") -> None:
    head, body = file.read_text().split("\n\n", 1)
    lines = [line for line in head.split("\n") if not line.startswith(f"{name}: ")] + [f"{name}: {value}"]
    new = temporary(file.parent, ".headers.", "\n".join(lines) + f"\n\n{body}")
    file.unlink()
    move(new, file)


def drop_audits() -> None:
    for folder in [path for path in AUDITS.glob("*") if path.is_dir()]:
        shutil.rmtree(folder)


def send(role: str, draft: str) -> None:
    text = Path(draft).read_text()
    AUDITS.mkdir(exist_ok=True)
    with (AUDITS / ".lock").open("a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        record = AUDITS / hashlib.sha256(role.encode()).hexdigest() / "card.edn"
        if not record.exists() or record.read_text() != text:
            drop_audits()
            move(temporary(record.parent, ".audit.", text), record)
            print("AUDIT_REQUIRED\nHANDOFF_NOT_QUEUED")
            return
        (MAIN / "sequence.lock").mkdir()
        number = int((MAIN / "sequence").read_text()) + 1 if (MAIN / "sequence").exists() else 1
        (MAIN / "sequence").write_text(f"{number:06}\n")
        (MAIN / "sequence.lock").rmdir()
        now, to = time.gmtime(), header(text, "to")
        id_ = f"{time.strftime('%Y%m%dT%H%M%SZ', now)}_{number:06}_from_{role}"
        name = f"50_{id_}_to_{to}.handoff"
        head = f"id: {id_}\nfrom: {role}\nto: {to}\npriority: 50\ntype: git_handoff\ntask_id: t1\ntask: cave\ncommit: 0123456789"
        (MAIN / f"outbox/tmp/{name}.tmp").write_text(f"{head}\ncreated_at: {time.strftime('%FT%TZ', now)}\n\nmerge it\n")
        move(MAIN / f"outbox/tmp/{name}.tmp", MAIN / "outbox" / name)
        drop_audits()
        Path(draft).unlink()
        print(f"HANDOFF QUEUED: {MAIN / 'outbox' / name}")


def next_(role: str) -> None:
    inbox, is_batch = BOXES[role] / "inbox", role == "cleaner"
    target = inbox / "in_process" / ("batch_20260915T140531Z_000001" if is_batch else "")
    target.mkdir(exist_ok=not is_batch)
    for file in mail_in(inbox / "new")[: None if is_batch else 1]:
        move(file, target / file.name)
        restamp(target / file.name, "dequeued_at")
        restamp(target / file.name, "task_base_commit", "9876543210")
    if is_batch:
        move(temporary(target, ".batch-manifest.", "{}\n"), target / "batch_manifest.edn")
    print("TASK_ID: t1")


def finish(role: str) -> None:
    inbox = BOXES[role] / "inbox"
    [work] = (inbox / "in_process").iterdir()
    if work.is_file():
        (inbox / "completed" / work.name).unlink(missing_ok=True)
    for file in mail_in(work) if work.is_dir() else [work]:
        restamp(file, "completed_at")
    move(work, inbox / "completed" / work.name)
    print("COMPLETED: by the helper")


def queued() -> list[Path]:
    return [box / "outbox" / name for box in BOXES.values() for name in sorted(os.listdir(box / "outbox")) if name.endswith(".handoff")]


def hold() -> None:
    for file in queued():
        move(file, PENDING / file.name)
        (PENDING / f"{file.stem}.reviews.json").write_text("[]\n")


def approve() -> None:
    for file in mail_in(PENDING):
        (MAIN / "outbox" / file.name).write_text("approved: true\n" + file.read_text())
        file.unlink()
        (PENDING / f"{file.stem}.reviews.json").unlink()


def deliver(how: str = "") -> None:
    """With `stumble` it fails after the copies, and with `earlier` it writes them in place."""
    for file in queued():
        text, state = file.read_text(), file.with_name(f"{file.name}.retry.edn")
        attention = MAIN / "delivery_attention" / f"{header(text, 'id')}.edn"
        for role in header(text, "to").split(","):
            new, copy = BOXES[role] / "inbox/new" / file.name, text.replace("\npriority", f"\nrecipient: {role}\npriority", 1)
            if how == "earlier":
                new.write_text(copy)
            elif not new.exists():
                move(temporary(new.parent, ".delivery.", copy), new)
        if how == "stumble":
            for report in (state, attention):
                move(temporary(report.parent, ".state.", "{:attempt 3}\n"), report)
            continue
        move(file, BOXES.get(header(text, "from"), MAIN) / "sent" / file.name)
        state.unlink(missing_ok=True)
        attention.unlink(missing_ok=True)


def reject(how: str = "") -> None:
    for file in queued():
        failed = file.parent.parent / "failed"
        if how == "earlier":
            file.with_name(f"{file.name}.error").write_text("no such card\n")
        move(file, failed / file.name)
        if how != "earlier":
            (failed / f"{file.name}.error").write_text("no such card\n")


def start(role: str) -> None:
    text = f"from: (New Task)\nid: card-1\nto: {role}\npriority: 50\ntype: note\ntask_id: t1\ntask: cave\n\nDig.\n"
    (MAIN / f"outbox/50_20260915T140531Z_from_New_Task_to_{role}.handoff").write_text(text)


def retry(role: str) -> None:
    for file in PENDING.glob("*"):
        file.unlink()
    drop_audits()
    inbox = BOXES[role] / "inbox"
    if done := mail_in(inbox / "completed"):
        move(done[0], inbox / "in_process" / done[0].name)
    else:
        text = f"from: (Retry)\nto: {role}\npriority: 50\ntype: note\ntask_id: t1\ntask: cave\n\nAgain.\n"
        (inbox / "in_process/50_retry_t1.handoff").write_text(text)


def delete() -> None:
    for file in [file for box in BOXES.values() for file in mail_in(box)]:
        shutil.copy(file, Path.home())
        file.unlink()
    drop_audits()


def stop(role: str) -> None:
    for file in queued() + mail_in(PENDING) + [file for box in BOXES.values() for file in mail_in(box / "inbox/new")]:
        file.unlink()
    for file in mail_in(BOXES[role] / "inbox/in_process"):
        file.unlink()
    for batch in (BOXES[role] / "inbox/in_process").glob("batch_*"):
        shutil.rmtree(batch)
    drop_audits()


OPERATIONS = [send, next_, finish, hold, approve, deliver, reject, start, retry, delete, stop]
{operation.__name__.rstrip("_"): operation for operation in OPERATIONS}[sys.argv[1]](*sys.argv[2:])
