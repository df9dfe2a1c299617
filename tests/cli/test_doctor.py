"""`tpustack doctor` against projects that are not ready, each in one way."""

import pytest
import typer

from support.project import REPOSITORY
from tpustack.cli.doctor import doctor
from tpustack.config.permissions import user_needs
from tpustack.config.stack import StackConfig
from tpustack.gcp.network import ssh_sources


@pytest.fixture
def examine(project, cloud, engine, capsys):
    def examine(failed, **faults):
        cloud.control("faults", **faults)
        with pytest.raises(typer.Exit) as ending:
            doctor("dev")
        printed = capsys.readouterr().out
        assert ending.value.exit_code == failed, printed
        return printed

    return examine


def test_a_ready_project_passes_and_only_reads_are_made(project, cloud, engine):
    printed = project.tpustack("doctor", "-s", "dev")
    topics = [line.partition(":")[0].split(maxsplit=1) for line in printed.splitlines()[:-1]]
    assert topics == [
        ["ok", topic] for topic in ("Pulumi", "credentials", "APIs", "OS Login", "permissions", "network", "hardware")
    ]
    posts = {call["call"] for call in cloud.control("journal") if not call["call"].startswith("GET")}
    assert posts == {"POST /tokeninfo", "POST /v1/projects/rehearsal:testIamPermissions"}


def test_a_disabled_api_fails_only_when_the_stack_will_not_enable_it(examine, project):
    fix = "gcloud services enable tpu.googleapis.com compute.googleapis.com --project=rehearsal"
    printed = examine(False, disabled_apis=["tpu", "compute"])
    assert fix in printed
    assert "hardware: not checked" in printed
    project.configure(manage={"apis": False})
    assert fix in examine(True)


def test_a_missing_permission_names_its_role_and_the_key_that_avoids_it(examine, project):
    printed = examine(True, denied=["compute.firewalls.create", "iap.tunnelInstances.accessViaIAP"])
    assert "you lack compute.firewalls.create. Set `manage.firewall: false`" in printed
    assert (
        "add-iam-policy-binding rehearsal --member=user:user@example.com --role=roles/compute.securityAdmin" in printed
    )
    assert "iap" not in printed
    project.configure(manage={"firewall": False})
    examine(False)


def test_a_shared_vpc_is_asked_about_in_its_host_project(examine, project):
    project.configure(network={"project": "host", "subnetwork": "tpus", "nat": True})
    assert "add-iam-policy-binding host " in examine(True, denied=["compute.routers.create"])


def test_a_grant_that_may_be_on_one_bucket_only_warns(examine):
    assert "warning permissions: to use the bucket" in examine(False, denied=["storage.objects.get"])


def test_os_login_needs_its_role_and_its_api(examine):
    examine(False, denied=["compute.instances.osAdminLogin"], disabled_apis=["oslogin"])
    printed = examine(True, os_login="project")
    assert "--role=roles/compute.osAdminLogin" in printed
    assert "gcloud services enable oslogin.googleapis.com" in printed


def test_a_closed_network_fails_unless_the_stack_will_open_it(examine, project):
    assert "gcloud compute firewall-rules create" in examine(True, ssh_sources=[])
    project.configure(network={"access": "iap"})
    examine(False)
    assert "--enable-private-ip-google-access" in examine(True, private_google_access=False)


def test_a_zone_without_the_type_or_the_runtime(examine, project):
    project.configure(tpu={"zone": ["us-central2-b", "us-west4-a"]})
    printed = examine(True)
    assert "us-central2-b offers v4-16" in printed
    assert "tpu-vm accelerator-types list --zone=us-west4-a" in printed
    assert "tpu-vm versions list --zone=us-west4-a" in printed


def test_an_existing_tpu_that_is_not_there(examine, project):
    project.configure(tpu={"create": "existing", "name": "theirs"})
    assert "theirs in us-central2-b is not there" in examine(True)


def test_refused_credentials_end_the_checks(examine):
    printed = examine(True, errors=[{"call": "tokeninfo", "code": 16, "message": "Expired."}])
    assert "gcloud auth application-default login" in printed
    assert "APIs" not in printed


def test_an_old_pulumi_and_no_project(examine, project, monkeypatch):
    for module in ("tpustack.project.binary", "tpustack.cli.doctor"):
        monkeypatch.setattr(f"{module}.OLDEST", (99, 0, 0))
    project.configure(target=None)
    printed = examine(True)
    assert "no CLI 99.0.0 or later" in printed
    assert "pulumi config set gcp:project" in printed


def test_the_manual_lists_every_role():
    keys = {"bucket": {}, "registry": {}, "network": {"access": "iap", "nat": True}, "job": {"ttl": "1h"}}
    config = StackConfig(tpu={"accelerator": "v4-8", "zone": "us-central2-b"}, **keys)
    needs = user_needs(config, os_login=True, tpu_permissions=["tpu.nodes.create"])
    manual = (REPOSITORY / "docs/networks.md").read_text()
    assert [need.role for need in needs if f"| `{need.role}` |" not in manual] == []


@pytest.mark.parametrize(
    ("denial", "admitted"),
    [
        ({"priority": 1000}, False),
        ({"priority": 65534}, True),
        ({"sourceRanges": ["10.1.0.0/16", "::/0"]}, True),
        ({"targetTags": ["others"]}, True),
        ({"denied": [{"IPProtocol": "tcp", "ports": ["3389"]}]}, True),
    ],
)
def test_a_denial_overrides_a_rule_only_when_it_covers_it_and_comes_first(denial, admitted):
    allow = {"allowed": [{"IPProtocol": "tcp", "ports": ["20-30"]}], "sourceRanges": ["10.0.0.0/8"]}
    deny = {"denied": [{"IPProtocol": "all"}], "sourceRanges": ["0.0.0.0/0"], "priority": 10} | denial
    assert ssh_sources([allow, deny], ["ours"]) == (["10.0.0.0/8"] if admitted else [])
