"""Runs a command in a network namespace that has only loopback. It needs no root.

Usage: isolated.py COMMAND...
"""

import fcntl
import os
import socket
import struct
import sys

SET_FLAGS, UP = 0x8914, 1  # Linux's SIOCSIFFLAGS and IFF_UP
INSIDE = "--inside"


def main(arguments: list[str]) -> None:
    if arguments[0] != INSIDE:
        again = [sys.executable, __file__, INSIDE, *arguments]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *again])
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    os.execvp(arguments[1], arguments[1:])


if __name__ == "__main__":
    main(sys.argv[1:])
