"""A private network namespace with only a loopback interface, for programs that listen on every interface.

Run as a script in a new network namespace, it brings loopback up and keeps the namespace until its input closes.
"""

import shutil
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager

UNSHARE = ["unshare", "--map-root-user", "--net"]
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def is_available():
    return bool(shutil.which("nsenter")) and subprocess.run([*UNSHARE, "true"], check=False).returncode == 0


@contextmanager
def open_network_namespace():
    """Yield the command prefix that runs a program in a new namespace."""
    with subprocess.Popen(
        [*UNSHARE, sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        assert process.stdout.readline()
        yield ["nsenter", f"--target={process.pid}", "--user", "--net", "--preserve-credentials"]


def enable_loopback():
    import fcntl  # not on Windows, where the tests that need this skip

    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


if __name__ == "__main__":
    enable_loopback()
    print("ready", flush=True)
    sys.stdin.read()
