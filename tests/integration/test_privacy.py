"""Every connection that any command attempts, as strace sees it: native code and worker processes included."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from itertools import groupby

import pytest
from support.common import FIXTURES, write_cohort
from support.display_results import create_result, write_dicom

from hilum.cli.app import app
from hilum.io.image_source import ImageSource
from hilum.outputs.dicom.writer import write_dicom_results
from hilum.outputs.display_result import ResultType
from hilum.synthetic import slides

BACKBONE = "test_resnet.r160_in1k"
PULL_PORT, PUSH_PORT, RAY_PORT, HUB_PORT = "11", "12", "13", "14"  # nothing listens in the test's network namespace
SMALL_NETWORK = f"--backbone {BACKBONE} --set size=64"
OFFLINE_COMMANDS = [
    f"demo --backbone {BACKBONE}",
    "label hilum-demo/new/reports.csv",
    "check findings cohort.csv",
    f"compare classes cohort.csv --column label=kind --out compared --folds 2 {SMALL_NETWORK} --set tuned=none",
    f"train anomalies cohort.csv --out anomalies {SMALL_NETWORK} --set bank=100",
    "train tissue slides.csv --out tissue --recipe dmmn --set width=0.04 --set size=128 --set epochs=1",
    f"evaluate {FIXTURES / 'format-1-findings'} cohort.csv --out scores",
    "predict anomalies scan.dcm --out results --dicom",
    "discover anomalies scan.dcm --out markers",
    "predict tissue slide00.tif --out masks",
    "serve anomalies --port 0",
    f"download {BACKBONE} --to backbones",
    "embed anomalies scan.dcm --out embeddings",
    "backbones",
    "doctor",
    "review results --port 0 --no-browser",
    f"calibrate {FIXTURES / 'format-1-findings'} cohort.csv --out calibrated --operating-point youden",
    "cache --clear",
]
ONLINE_COMMANDS_BY_PORT = {
    PULL_PORT: f"pacs pull http://127.0.0.1:{PULL_PORT} --out pulled",
    PUSH_PORT: f"pacs push http://127.0.0.1:{PUSH_PORT} for-pacs",
    RAY_PORT: f"predict anomalies scan.dcm --out remote --ray 127.0.0.1:{RAY_PORT}",
    HUB_PORT: "download resnet18.a1_in1k --to backbones",
}
RUN_COMMANDS_SCRIPT = """
import json, os, signal, sys, types
from hilum.utils.process_tuning import reduce_garbage_collection
reduce_garbage_collection()
import hilum.cli, hilum.api.demo, hilum.pacs.client, uvicorn

async def interrupt_server(_):
    os.kill(os.getpid(), signal.SIGINT)

uvicorn.Server.main_loop = interrupt_server
hilum.api.demo.STUDY_COUNT = 24
hilum.api.demo.NEW_STUDY_COUNT = 1
hilum.pacs.client.RETRY_DELAYS = ()
sys.modules["huggingface_hub.utils._http"].time = types.SimpleNamespace(sleep=lambda seconds: None)
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    try:
        hilum.cli.main()
    except SystemExit as exit:
        print("status", exit.code or 0)
"""


def write_hub_cache(directory, weights_path):
    repository = directory / f"models--timm--{BACKBONE}"
    for name in "refs", "snapshots/first":
        (repository / name).mkdir(parents=True)
    (repository / "refs/main").write_text("first")
    shutil.copyfile(weights_path, repository / "snapshots/first/model.safetensors")


def write_inputs(directory):
    write_cohort(directory, 40, kind=lambda index: index // 2 % 2)
    slides.write_cohort(directory, 4, 256, 2)
    write_dicom(directory / "scan.dcm")
    source = ImageSource("a", directory / "scan.dcm")
    write_dicom_results(directory, "ab" * 16, 1, source, [create_result(ResultType.SINGLE_LABEL)])


def test_every_command_is_traced():
    command_names = {command.callback.__name__ for command in app.registered_commands}
    assert command_names <= {command.split()[0] for command in OFFLINE_COMMANDS}


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_commands_connect_only_to_the_hub_or_a_requested_address(network_prefix, backbones, tmp_path):
    write_hub_cache(tmp_path / "hub", backbones / "test_resnet.safetensors")
    write_inputs(tmp_path)
    # A minimal environment, since some libraries send no telemetry where variables such as CI are set.
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    environment |= {
        "HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_ENDPOINT": f"http://127.0.0.1:{HUB_PORT}",
        "HILUM_CORES": "1",  # one worker per pool
        "OMP_NUM_THREADS": "1",
    }
    strace = ["strace", "-f", "-qq", "--seccomp-bpf", "-o", "calls", "-e", "trace=connect,sendto,sendmsg,sendmmsg"]
    argument_lists = [command.split() for command in [*OFFLINE_COMMANDS, *ONLINE_COMMANDS_BY_PORT.values()]]
    command = [*network_prefix, *strace, sys.executable, "-c", RUN_COMMANDS_SCRIPT, json.dumps(argument_lists)]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)

    expected_statuses = ["0"] * len(OFFLINE_COMMANDS) + ["2"] * len(ONLINE_COMMANDS_BY_PORT)
    assert re.findall(r"^status (\d+)", result.stdout, re.M) == expected_statuses, result.stderr
    endpoints = re.findall(r"sin6?_port=htons\((\d+)\).*?\"(.*?)\"", (tmp_path / "calls").read_text(errors="replace"))
    expected_ports = [port for port in ONLINE_COMMANDS_BY_PORT if port != RAY_PORT or find_spec("ray")]
    assert [endpoint for endpoint, _ in groupby(endpoints)] == [(port, "127.0.0.1") for port in expected_ports]
