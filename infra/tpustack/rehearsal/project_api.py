"""What tpustack reads of Compute, Service Usage and IAM, and OS Login and the metadata server."""

import getpass

from aiohttp import web

from tpustack.rehearsal import tokens
from tpustack.rehearsal.faults import StatusError
from tpustack.rehearsal.web import FLEET, WORLD, require_api
from tpustack.rehearsal.world import Json

routes = web.RouteTableDef()


@routes.get("/compute/v1/projects/{project}")
async def project(request: web.Request) -> web.Response:
    require_api(request, "compute")
    items = [{"key": "enable-oslogin", "value": "TRUE"}] if request.app[WORLD].faults.os_login == "project" else []
    return web.json_response({"name": request.match_info["project"], "commonInstanceMetadata": {"items": items}})


@routes.get("/compute/v1/projects/{project}/global/networks/{network}/getEffectiveFirewalls")
async def firewalls(request: web.Request) -> web.Response:
    require_api(request, "compute")
    world = request.app[WORLD]
    sources = {"sourceRanges": world.faults.ssh_sources, "sourceTags": world.faults.ssh_source_tags}
    rules: list[Json] = [{"allows": [{"protocol": "tcp", "ports": ["22"]}], **sources}]
    rules += [resource["properties"] for resource in world.resources.values() if resource["type"].endswith(":Firewall")]
    shown = [
        {
            "allowed": [{"IPProtocol": entry.pop("protocol"), **entry} for entry in map(dict, rule["allows"])],
            **{key: rule[key] for key in ("sourceRanges", "sourceTags", "targetTags") if rule.get(key)},
        }
        for rule in rules
    ]
    return web.json_response({"firewalls": shown})


@routes.get("/compute/v1/projects/{project}/regions/{region}/firewallPolicies/getEffectiveFirewalls")
async def regional_policies(request: web.Request) -> web.Response:
    require_api(request, "compute")
    applies = request.app[WORLD].faults.regional_firewall_policy
    return web.json_response({"firewallPolicys": [{"type": "NETWORK_REGIONAL"}]} if applies else {})


@routes.get("/compute/v1/projects/{project}/regions/{region}/subnetworks/{name}")
async def subnetwork(request: web.Request) -> web.Response:
    require_api(request, "compute")
    return web.json_response({"privateIpGoogleAccess": request.app[WORLD].faults.private_google_access})


@routes.get("/v1/projects/{project}/services/{service}")
async def service(request: web.Request) -> web.Response:
    disabled = request.match_info["service"].partition(".")[0] in request.app[WORLD].faults.disabled_apis
    return web.json_response({"state": "DISABLED" if disabled else "ENABLED"})


@routes.post("/v1/projects/{project}:testIamPermissions")
async def test_permissions(request: web.Request) -> web.Response:
    require_api(request, "cloudresourcemanager")
    held = [name for name in (await request.json())["permissions"] if name not in request.app[WORLD].faults.denied]
    return web.json_response({"permissions": held} if held else {})


@routes.post("/tokeninfo")
async def token_info(request: web.Request) -> web.Response:
    return web.json_response({"email": "user@example.com"})


@routes.post("/v1/users/{user}:importSshPublicKey")
async def import_key(request: web.Request) -> web.Response:
    request.app[WORLD].login_keys.append((await request.json())["key"])
    return web.json_response({"loginProfile": {"posixAccounts": [{"primary": True, "username": getpass.getuser()}]}})


@routes.get("/metadata/{key}/computeMetadata/v1/{path:.*}")
async def metadata(request: web.Request) -> web.Response:
    world, path = request.app[WORLD], request.match_info["path"]
    machine = request.app[FLEET].by_key.get(request.match_info["key"])
    if not machine or request.headers.get("Metadata-Flavor") != "Google":
        raise StatusError(7, "This is not a worker's metadata address.")
    node = machine.node["body"]
    if path == "instance/service-accounts/default/token":
        token = tokens.mint(world.secret, node["id"])
        return web.json_response(
            {"access_token": token, "expires_in": world.faults.token_lifetime, "token_type": "Bearer"}
        )
    attributes = node.get("metadata", {}) | {
        "agent-worker-number": str(machine.index),
        "accelerator-type": node["acceleratorType"],
    }
    values = {f"instance/attributes/{key}": value for key, value in attributes.items()}
    values["instance/preempted"] = "TRUE" if machine.node.get("notice") else "FALSE"
    if path not in values:
        raise StatusError(5, f"The rehearsal has no metadata at {path}.")
    return web.Response(text=values[path], headers={"Metadata-Flavor": "Google"})
