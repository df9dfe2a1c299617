"""As much of the Storage JSON API as tpustack calls. A bucket is a folder, which is what jobs see as their output."""

import asyncio
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from tpustack.rehearsal.faults import StatusError
from tpustack.rehearsal.web import NODE, WORLD, page
from tpustack.rehearsal.world import World

routes = web.RouteTableDef()
BUCKET_TYPE = "gcp:storage/bucket:Bucket"


def bucket_folder(world: World, name: str) -> Path:
    return world.folder / "buckets" / name


def _path(request: web.Request, name: str) -> Path:
    world, bucket = request.app[WORLD], request.match_info["bucket"]
    if ".." in f"{bucket}/{name}".split("/") or name.startswith("/"):
        raise StatusError(3, "The rehearsal does not model such object names.")
    if not bucket_folder(world, bucket).is_dir():
        raise StatusError(5, "The specified bucket does not exist.")
    if (node := request[NODE]) and not world.holds_role(node, "bucket", bucket, "objectAdmin"):
        raise StatusError(7, f"The service account does not have storage.objects access to {bucket}.")
    return bucket_folder(world, bucket) / name


@routes.get("/storage/v1/b")
async def list_buckets(request: web.Request) -> web.Response:
    made = [r["properties"] for r in request.app[WORLD].resources.values() if r["type"] == BUCKET_TYPE]
    found = [bucket for bucket in made if bucket["name"].startswith(request.query.get("prefix", ""))]
    return page(request, "items", [{"name": bucket["name"], "location": bucket["location"]} for bucket in found])


@routes.get("/storage/v1/b/{bucket}/o")
async def list_objects(request: web.Request) -> web.Response:
    prefix, root = request.query.get("prefix", ""), _path(request, "")
    paths = (
        Path(folder, name) for folder, _, names in os.walk(_path(request, prefix.rpartition("/")[0])) for name in names
    )
    names = sorted(str(path.relative_to(root)) for path in paths)
    return page(request, "items", [{"name": name} for name in names if name.startswith(prefix)])


@routes.get("/storage/v1/b/{bucket}/o/{name:.+}")
async def download(request: web.Request) -> web.StreamResponse:
    try:
        file = _path(request, request.match_info["name"]).open("rb")
    except (FileNotFoundError, IsADirectoryError):
        raise StatusError(5, "No such object.") from None
    if request.query.get("alt") != "media":
        file.close()
        raise StatusError(3, "The rehearsal does not model object metadata.")
    return web.Response(body=file)


@routes.delete("/storage/v1/b/{bucket}/o/{name:.+}")
async def delete(request: web.Request) -> web.Response:
    with suppress(FileNotFoundError):
        _path(request, request.match_info["name"]).unlink()
        return web.Response(status=204)
    raise StatusError(5, "No such object.")


@routes.post("/upload/storage/v1/b/{bucket}/o")
async def upload(request: web.Request) -> web.Response:
    world, path = request.app[WORLD], _path(request, request.query["name"])
    await asyncio.sleep(world.faults.upload_seconds)
    descriptor, draft = tempfile.mkstemp(dir=world.folder)
    try:
        with open(descriptor, "wb") as file:
            async for chunk in request.content.iter_any():
                file.write(chunk)
            world.uploaded_by_user += 0 if request[NODE] else file.tell()
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    return web.json_response({"name": request.query["name"], "bucket": request.match_info["bucket"]})
