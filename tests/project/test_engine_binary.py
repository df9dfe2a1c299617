"""Getting the Pulumi CLI, and doing without it."""

import functools
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from pulumi.automation import _cmd

from support.waiting import processes_under, until
from tpustack.project import binary

INSTALLER = """#!/bin/sh
mkdir -p "$3/bin" && printf '#!/bin/sh\\necho v%s\\n' "$5" > "$3/bin/pulumi" && chmod +x "$3/bin/pulumi"
"""


@pytest.fixture
def no_engine(tmp_path, monkeypatch):
    """Only a CLI that is too old is at hand."""
    (tmp_path / "old").mkdir()
    (tmp_path / "old/pulumi").write_text("#!/bin/sh\necho v3.100.0\n")
    (tmp_path / "old/pulumi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/old:/usr/bin:/bin")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    binary.find_pulumi.cache_clear()
    yield
    binary.find_pulumi.cache_clear()


def test_the_official_release_is_installed_into_our_cache(no_engine, tmp_path, monkeypatch):
    with pytest.raises(binary.NoEngineError, match="TPUSTACK_NO_DOWNLOAD is set"):
        binary.find_pulumi()
    (tmp_path / "install.sh").write_text(INSTALLER)
    with HTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        download = _cmd._download_to_file
        monkeypatch.setattr(
            _cmd,
            "_download_to_file",
            lambda _, path: download(f"http://127.0.0.1:{server.server_port}/install.sh", path),
        )
        monkeypatch.delenv("TPUSTACK_NO_DOWNLOAD")
        assert binary.find_pulumi() == tmp_path / "cache/tpustack/engine" / binary.VERSION / "bin/pulumi"


def test_with_no_engine_a_rehearsal_says_so_and_still_runs_the_job(project, tmp_path):
    hidden = "import sys, tpustack.cli; sys.prefix = sys.argv.pop(1); tpustack.cli.main()"
    variables = {"PATH": "/usr/bin:/bin", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    output = project.start(sys.executable, "-c", hidden, tmp_path, "rehearse", env=variables).finish()
    assert "without Pulumi" in output
    assert "hello" in output
    until(lambda: not processes_under(project.root), "everything to exit", limit=5)
