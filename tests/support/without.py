"""without.py sockets|pidfds COMMAND...: runs the command with those system calls refused, as a sandbox does."""

import ctypes
import errno
import os
import struct
import sys

# connect, sendto and setsockopt; pidfd_send_signal and pidfd_open.
SOCKET_CALLS = {"x86_64": [42, 44, 54], "aarch64": [203, 206, 208]}
REFUSED = {"sockets": (SOCKET_CALLS[os.uname().machine], errno.EPERM), "pidfds": ([424, 434], errno.ENOSYS)}
LOAD_CALL, IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, FAIL_WITH = 0x7FFF0000, 0x50000
NO_NEW_PRIVILEGES, SET_SECCOMP, FILTER_MODE = 38, 22, 2


def refuse(calls: list[int], error: int) -> None:
    steps = [(LOAD_CALL, 0, 0, 0)]
    for call in calls:
        steps += [(IF_EQUAL, 0, 1, call), (RETURN, 0, 0, FAIL_WITH | error)]
    steps.append((RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_ulong(0)
    if prctl(NO_NEW_PRIVILEGES, ctypes.c_ulong(1), zero, zero, zero) or prctl(SET_SECCOMP, ctypes.c_ulong(FILTER_MODE), program):
        sys.exit("the filter could not be set")


if __name__ == "__main__":
    refuse(*REFUSED[sys.argv[1]])
    os.execvp(sys.argv[2], sys.argv[2:])
