"""`melaflow fetch` against a loopback server that behaves, and misbehaves, like the archive."""

import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from melaflow import events
from melaflow.cli.app import app
from melaflow.sources import fetch
from tests.samples import capture_refusal, make_jpeg, make_zip, read_diagnoses

IMAGES = "ISIC2018_Task3_Training_Input.zip"


class ArchiveHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.removeprefix("/2018/")
        if name not in server.files:
            return self.send_error(404)
        content = server.files[name]
        version = f'"{zlib.crc32(content)}"'
        resumed = server.ranges and self.headers["If-Range"] == version
        start = int(self.headers["Range"][6:-1]) if resumed else 0
        if start >= len(content):
            return self.send_error(416)
        server.starts.append((name, start))
        self.send_response(206 if resumed else 200)
        self.send_header("ETag", version)
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        return self.wfile.write(
            content[start : server.cutoffs.pop(0) if name == IMAGES and server.cutoffs else None]
        )

    def log_message(self, *arguments):
        pass


@pytest.fixture
def archive(monkeypatch):
    monkeypatch.setattr(fetch, "RETRY_DELAY_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = ThreadingHTTPServer(("127.0.0.1", 0), ArchiveHandler)
    server.files = {
        "ISIC2018_Task3_Training_GroundTruth.zip": make_zip(
            {"t.csv": "image,MEL,NV\na,1,0\nb,0,1"}
        ),
        "ISIC2018_Task3_Training_LesionGroupings.csv": b"image,lesion_id\na,1\nb,2\n",
        IMAGES: make_zip({"a.jpg": make_jpeg(0), "b.jpg": make_jpeg(1)}),
    }
    server.starts, server.cutoffs, server.ranges = [], [], True
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def interrupt_download(archive, directory):
    archive.cutoffs = [1000] * 4
    assert "resume the download" in capture_refusal(
        fetch.fetch_release, "isic2018", directory, archive.url
    )
    archive.starts.clear()


def test_the_command_shows_the_licence_and_leaves_a_readable_data_set(archive, tmp_path):
    arguments = ["fetch", "isic2018", "--out", str(tmp_path), "--mirror", archive.url]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0
    assert "CC BY-NC 4.0" in result.output
    assert read_diagnoses(tmp_path) == {"a": "mel", "b": "nv"}
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert len(archive.starts) == 3


def test_a_connection_that_drops_repeatedly_is_resumed_with_progress(archive, tmp_path):
    archive.cutoffs, received = list(range(200, 1600, 200)), []
    with events.add_listener(received.append):
        fetch.fetch_release("isic2018", tmp_path, archive.url)
    assert (tmp_path / IMAGES).read_bytes() == archive.files[IMAGES]
    assert [start for name, start in archive.starts if name == IMAGES] == [*range(0, 1600, 200)]
    assert received[-1].done == received[-1].total == len(archive.files[IMAGES])


def test_a_partial_download_is_no_data_set_and_the_next_command_finishes_it(archive, tmp_path):
    interrupt_download(archive, tmp_path)
    assert "missing" in capture_refusal(read_diagnoses, tmp_path)
    fetch.fetch_release("isic2018", tmp_path, archive.url)
    assert archive.starts == [(IMAGES, 1000)]
    assert (tmp_path / IMAGES).read_bytes() == archive.files[IMAGES]


@pytest.mark.parametrize("change", ["file", "no ranges", "all there"])
def test_a_download_that_cant_be_resumed_starts_again(change, archive, tmp_path):
    interrupt_download(archive, tmp_path)
    archive.ranges = change != "no ranges"
    if change == "file":
        archive.files[IMAGES] = make_zip({"a.jpg": make_jpeg(2), "b.jpg": make_jpeg(3)})
    if change == "all there":
        (tmp_path / f".{IMAGES}.part").write_bytes(archive.files[IMAGES])
    fetch.fetch_release("isic2018", tmp_path, archive.url)
    assert (tmp_path / IMAGES).read_bytes() == archive.files[IMAGES]


def test_a_wrong_name_file_or_reply_is_refused(archive, tmp_path):
    assert "Did you mean 'isic2019'" in capture_refusal(
        fetch.fetch_release, "isic-2019", tmp_path, archive.url
    )
    assert "404" in capture_refusal(fetch.fetch_release, "isic2019", tmp_path, archive.url)
    archive.files[IMAGES] = b"Please log in"
    assert "not a zip" in capture_refusal(fetch.fetch_release, "isic2018", tmp_path, archive.url)
    assert not (tmp_path / IMAGES).exists()
