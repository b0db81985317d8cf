"""Every download here comes from a server on this machine."""

import hashlib
import http.server
import io
import sys
import tarfile
import threading
from types import SimpleNamespace

import pytest
from demo_runs import run_demo, small_data

from mdpipe.demo import _download


@pytest.fixture
def site(tmp_path, monkeypatch):
    records = (small_data(tmp_path, train_rows=16) / "data_batch_1.bin").read_bytes()
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name in (*_download.FILES, "readme.html"):
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(records)
            archive.addfile(member, io.BytesIO(records))
    site = SimpleNamespace(body=packed.getvalue(), status=200, requests=0, records=records)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            site.requests += 1
            self.send_response(site.status)
            self.end_headers()
            self.wfile.write(site.body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        site.constants = {
            "URL": f"http://127.0.0.1:{server.server_port}/cifar-10-binary.tar.gz",
            "SHA256": hashlib.sha256(site.body).hexdigest(),
            "SIZE_BYTES": len(site.body),
        }
        for name, value in site.constants.items():
            monkeypatch.setattr(_download, name, value)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        server.shutdown()


def test_the_demo_downloads_once_and_later_runs_find_it(site, tmp_path):
    code = (
        "import sys; from mdpipe.demo import __main__, _download;"
        f"vars(_download).update({site.constants!r}); sys.exit(__main__.main())"
    )
    first, again, plain = (
        run_demo(tmp_path, "--epochs", 1, *flags, start=(sys.executable, "-c", code))
        for flags in (["--download"], ["--download"], [])
    )
    assert site.requests == 1 and "100%" in first.err
    for run in (first, again, plain):
        assert f"CIFAR-10 from {_download.cache_folder()}" in run.out and not run.saved["generated_data"]


def test_a_download_completes_a_cache_that_lost_a_file(site):
    _download.download()
    (_download.cache_folder() / "data_batch_3.bin").unlink()
    assert not _download.is_cached()
    _download.download()
    found = {path.name: path.read_bytes() for path in _download.cache_folder().parent.rglob("*.*")}
    assert found == dict.fromkeys(_download.FILES, site.records)


@pytest.mark.parametrize(
    ("status", "change", "message"),
    [
        (200, lambda body: body[:-100], "ended after"),
        (200, lambda body: body[::-1], "fails its checksum"),
        (200, lambda body: body + b"more", "fails its checksum"),
        (404, lambda body: b"", "could not download .* 404"),
    ],
)
def test_a_bad_download_says_why_and_keeps_nothing(site, tmp_path, status, change, message):
    site.status, site.body = status, change(site.body)
    with pytest.raises(OSError, match=message):
        _download.download()
    assert [path for path in (tmp_path / "cache").rglob("*") if path.is_file()] == []
