"""Training with two real processes."""

import json
import os
import socket
import subprocess
import sys
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support.common import write_cohort

import hilum
from hilum.synthetic import slides
from hilum.training.distributed import DistributedContext, choose_port

ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
TRAINING_SCRIPT = """
import json, sys, hilum.utils.process_tuning
hilum.utils.process_tuning.reduce_garbage_collection()
from hilum.training import trainer
trainer.CHECKPOINT_INTERVAL_SECONDS = 0
for call in json.loads(sys.argv[1]):
    try:
        assert hilum.train(**call).classes
    except hilum.Refusal as refusal:
        sys.exit(f"refused: {refusal}")
"""


def launch_slurm_step(network_prefix, calls):
    command = [*network_prefix, sys.executable, "-c", TRAINING_SCRIPT, json.dumps(calls, default=str)]
    environment = ENVIRONMENT | {"MASTER_ADDR": "127.0.0.1", "SLURM_STEP_NUM_TASKS": "2"}
    return [
        subprocess.Popen(command, env=environment | {"SLURM_PROCID": rank}, stderr=subprocess.PIPE) for rank in "01"
    ]


def test_process_group_requires_a_launched_step_and_an_address(monkeypatch):
    for name, value in {"SLURM_PROCID": "3", "SLURM_NTASKS": "4", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert DistributedContext.from_environment() == DistributedContext()  # the batch script itself
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert DistributedContext.from_environment() == DistributedContext(3, 4)
    monkeypatch.delenv("MASTER_ADDR")
    assert DistributedContext.from_environment() == DistributedContext()


def test_slurm_jobs_and_steps_on_one_node_get_distinct_ports(monkeypatch):
    ports = set()
    for job_id, step_id in [(4100, 0), (4101, 0), (4100, 1), (4101, 1), (4163, 0)]:
        monkeypatch.setenv("SLURM_JOB_ID", str(job_id))
        monkeypatch.setenv("SLURM_STEP_ID", str(step_id))
        ports.add(choose_port())
    assert len(ports) == 5
    assert all(1024 < port < 32768 for port in ports)


def test_rendezvous_times_out_without_a_main_process(monkeypatch):
    monkeypatch.setattr("hilum.training.distributed._RENDEZVOUS_TIMEOUT", timedelta(seconds=0.3))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    with socket.socket() as bound_socket:  # it holds a port, and does not listen
        bound_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MASTER_PORT", str(bound_socket.getsockname()[1]))
        with (
            pytest.raises(hilum.Refusal, match="lost the others"),
            DistributedContext(1, 2).join_process_group(torch.device("cpu")),
        ):
            pass


def test_torchrun_gives_the_predictions_of_one_process(network_prefix, cohort, fast_options, tmp_path):
    settings = {"size": 64, "heads": 2, "epochs": 6, "dropout": 0}
    launch = [
        *network_prefix,
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    command = [
        "-m",
        "hilum",
        "train",
        "findings",
        cohort,
        "--out",
        tmp_path / "two",
        "--backbone",
        fast_options["backbone"],
    ]
    command += [f"--set={key}={value}" for key, value in settings.items()]
    empty_cache = ENVIRONMENT | {"HILUM_CACHE": str(tmp_path / "cache")}
    process = subprocess.run([*launch, *command], env=empty_cache, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("Report:") == 1
    assert process.stderr.count("with 2 processes") == 1
    block_count = sum(-(-path.stat().st_size // 4096) for path in (tmp_path / "cache").rglob("*.npy"))
    assert (tmp_path / "cache/arrays/tally").stat().st_size == block_count  # what both have is counted once
    single_process_model = hilum.train("findings", cohort, tmp_path / "one", **fast_options | {"settings": settings})
    one, two = (
        model.predict(cohort).to_frame().filter(like="p_")
        for model in (single_process_model, hilum.load(tmp_path / "two"))
    )
    assert one.std().min() > 0.05
    np.testing.assert_allclose(two, one, atol=0.02)


def test_training_resumes_to_the_same_model_after_a_process_dies(network_prefix, backbones, tmp_path):
    data, backbone = write_cohort(tmp_path, 50), backbones / "test_resnet.safetensors"
    gan_settings = {"size": 64, "width": 2, "patches": 8, "epochs": 4, "batch": 8, "shown": 2}
    gan = {"task": "anomalies", "data": data, "recipe": "f-anogan", "settings": gan_settings}
    main_process, other_process = launch_slurm_step(network_prefix, [gan | {"out": tmp_path / "resumed"}])
    while not any(tmp_path.glob("resumed/.hilum.work/*/*/scratch/gan_checkpoint.pt")) and main_process.poll() is None:
        time.sleep(0.005)
    other_process.kill()
    other_process.communicate()
    assert b"refused: Process 0 has lost the others" in main_process.communicate()[1]

    accumulation = {"task": "findings", "data": data, "recipe": "chestxray8", "backbone": backbone}
    accumulation["settings"] = {"size": 64, "epochs": 2, "batch": 15, "part": 7}  # so that the shards are uneven
    tissue = {"task": "tissue", "data": slides.write_cohort(tmp_path / "slides", 4, 256, 2), "recipe": "dmmn"}
    tissue["settings"] = {"size": 128, "width": 1 / 16, "epochs": 1, "network": "unet", "checked": 1}
    calls = {"resumed": gan, "uninterrupted": gan, "two": accumulation, "tissue": tissue}
    for process in launch_slurm_step(network_prefix, [call | {"out": tmp_path / name} for name, call in calls.items()]):
        _, stderr = process.communicate()
        assert process.returncode == 0, stderr.decode()
    resumed, uninterrupted = (
        (tmp_path / name / "model/weights.safetensors").read_bytes() for name in ("resumed", "uninterrupted")
    )
    assert resumed == uninterrupted
    hilum.train(**accumulation, out=tmp_path / "one")
    one, two = (load_file(tmp_path / name / "model/weights.safetensors")["prediction.bias"] for name in ("one", "two"))
    np.testing.assert_allclose(two, one, atol=1e-3)
