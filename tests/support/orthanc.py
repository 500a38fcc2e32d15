"""A real Orthanc for tests, which can be reached on loopback only.

Debian's Orthanc cannot be told which address to listen on. So it runs in a separate network namespace, where this
module, run as a program, relays to it from a loopback socket that the test opened.
"""

import asyncio
import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from support import network_namespace

_PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
_EXECUTABLE = shutil.which("Orthanc") or shutil.which("Orthanc", path="/usr/sbin")
USER = "reader"
PASSWORD = "hunter2-the-secret"
_UNSHARE_COMMAND = [*network_namespace.UNSHARE, "--pid", "--kill-child"]
_INNER_PORT = 8042
_TESTS_DIRECTORY = Path(__file__).parents[1]


def is_available():
    return bool(_EXECUTABLE and _PLUGIN.exists()) and network_namespace.is_available()


@contextmanager
def run_orthanc(storage_directory, **settings):
    """Yield the base URL. `settings` are added to the configuration."""
    storage_directory = storage_directory.resolve()
    settings |= {
        "StorageDirectory": str(storage_directory),
        "Plugins": [str(_PLUGIN)],
        "HttpPort": _INNER_PORT,
        "DicomServerEnabled": False,
        "AuthenticationEnabled": True,
        "RegisteredUsers": {USER: PASSWORD},
        "SyncStorageArea": False,
        "DicomWeb": {"Enable": True, "Root": "/dicom-web/"},
    }
    (storage_directory / "orthanc.json").write_text(json.dumps(settings))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [
            *_UNSHARE_COMMAND,
            sys.executable,
            "-m",
            __name__,
            str(listener.fileno()),
            storage_directory / "orthanc.json",
        ]
        with subprocess.Popen(
            command, pass_fds=[listener.fileno()], stdout=subprocess.PIPE, cwd=_TESTS_DIRECTORY
        ) as process:
            try:
                assert process.stdout.readline(), (storage_directory / "orthanc.log").read_text()
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                process.kill()


async def _copy_stream(reader, writer):
    with suppress(OSError):
        while chunk := await reader.read(2**16):
            writer.write(chunk)
            await writer.drain()
    writer.close()


async def _relay_connections(listener):
    async def handle_connection(reader, writer):
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", _INNER_PORT)
        await asyncio.gather(_copy_stream(reader, inner_writer), _copy_stream(inner_reader, writer))

    server = await asyncio.start_server(handle_connection, sock=listener)
    await server.serve_forever()


def _run_in_namespace(descriptor, config_path):
    network_namespace.enable_loopback()
    orthanc = subprocess.Popen([_EXECUTABLE, f"--logfile={Path(config_path).with_suffix('.log')}", config_path])
    while orthanc.poll() is None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", _INNER_PORT)):
            break
        time.sleep(0.05)
    else:
        return
    print("ready", flush=True)
    asyncio.run(_relay_connections(socket.socket(fileno=int(descriptor))))


if __name__ == "__main__":
    _run_in_namespace(*sys.argv[1:])
