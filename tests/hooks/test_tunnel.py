"""The IAP tunnel, against the installed gcloud's own code."""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from support.gcloud import Gcloud, sdk_folder
from support.waiting import need, until
from tpustack import targets
from tpustack.core.errors import TpustackError
from tpustack.hooks.tunnel import Tunnel, tunnel_environment

# Sends 4 MB as gcloud does, and says when it has begun and when it has ended. Then echoes what it receives.
THROUGH_GCLOUDS_CLASS = """
import pathlib, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/third_party"]
from googlecloudsdk.command_lib.compute.iap_tunnel import _StdinSocket
stream = _StdinSocket()
pathlib.Path(sys.argv[2]).touch()
for _ in range(256):
    stream.send(b"x" * 16384)
stream.send(stream.recv(16384))
"""


def is_blocked_or_gone(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in ("S", "Z")


def test_gclouds_own_stdin_class_outlasts_a_reader_that_pauses(cloud, tmp_path, monkeypatch):
    need("gcloud")
    for name, value in Gcloud(cloud, tmp_path).env.items():
        monkeypatch.setenv(name, value)
    library = sdk_folder() / "lib"
    tunnel = Tunnel([sys.executable, "-IS", "-c", THROUGH_GCLOUDS_CLASS, str(library), str(tmp_path / "begun")], None)
    try:
        tunnel.settimeout(60)
        until((tmp_path / "begun").exists)
        until(lambda: is_blocked_or_gone(tunnel._process.pid), "the buffer to fill")
        tunnel.send(b"end")
        received = b"".join(iter(lambda: tunnel.recv(1 << 16), b""))
    finally:
        tunnel.shutdown(socket.SHUT_RDWR)
        tunnel.close()
        words = tunnel.end()
    assert (len(received), received[-3:]) == ((4 << 20) + 3, b"end"), words


def test_gcloud_takes_the_stacks_token_over_its_own_login_and_impersonation(cloud, tmp_path, monkeypatch):
    gcloud, tokens = Gcloud(cloud, tmp_path), cloud.cloud("rehearsal").tokens
    (tmp_path / "token").write_text("gclouds-own")
    settings = tmp_path / "cfg/configurations/config_default"
    settings.parent.mkdir(parents=True)
    settings.write_text("[auth]\nimpersonate_service_account = other@example.iam.gserviceaccount.com\n")
    monkeypatch.setattr(os, "environ", gcloud.env)
    environment = tunnel_environment(tokens)
    monkeypatch.undo()
    listing = ["gcloud", "compute", "tpus", "tpu-vm", "list", "--zone=us-central2-b", "--format=json"]
    done = subprocess.run(listing, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, "[]"), done.stderr


@pytest.mark.parametrize(
    ("words", "meaning"),
    [
        ("The resource 'projects/p/zones/z/instances/t1v-n-0-w-0' was not found", "whenever it cannot connect"),
        ("Error while connecting [4003: 'failed to connect to backend'].", "still booting"),
        ("Error while connecting [4033: 'not authorized'].", "roles/iap.tunnelResourceAccessor"),
    ],
)
def test_a_tunnels_error_is_explained(words, meaning):
    tunnel = Tunnel(["sh", "-c", 'echo "$0" >&2', words], None)
    assert tunnel.recv(1) == b""
    tunnel.close()
    explained = tunnel.end()
    assert explained.startswith(words.rstrip("."))
    assert meaning in explained


def test_the_tunnel_is_checked_before_anything_is_bought(driver, project, monkeypatch):
    project.configure(workload=None, bucket=None, network={"access": "iap"}, tpu={"accelerator": "v4-8"})
    cloud = driver.connection
    with monkeypatch.context() as patch:
        patch.setattr(targets, "connect", lambda *_: replace(cloud, route=replace(cloud.route, tunnel=["no-gcloud"])))
        with pytest.raises(TpustackError, match="IAP tunnels need gcloud"):
            driver.up()
    assert driver.held() == ([], [])
    driver.faults(denied=["iap.tunnelInstances.accessViaIAP"], hold=["WAITING_FOR_RESOURCES"])
    up = driver.start()
    until(lambda: "Without roles/iap.tunnelResourceAccessor" in driver.said)
    driver.faults(hold=[])
    up.result(60)
