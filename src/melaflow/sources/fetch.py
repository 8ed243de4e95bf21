"""Download of a published data set, with retry and resume."""

import urllib.request
import zipfile
from http.client import HTTPException
from pathlib import Path
from urllib.error import URLError

from tenacity import Retrying, retry_if_exception, wait_fixed

from melaflow import events
from melaflow.errors import Refusal, suggest_nearest_name
from melaflow.resource_errors import translate_resource_errors
from melaflow.sources.layouts import LAYOUTS, Layout, format_downloads
from melaflow.store.directory import lock_file
from melaflow.store.protected_paths import refuse_protected_path

ORIGIN = "https://isic-archive.s3.amazonaws.com/challenges"
READ_TIMEOUT_SECONDS = 30
RETRY_DELAY_SECONDS = 1.0
_MAX_ATTEMPTS_WITHOUT_PROGRESS = 4
_NETWORK_ERRORS = (URLError, HTTPException, ConnectionError, TimeoutError)


def fetch_release(name: str, directory: Path, origin: str = ORIGIN) -> Layout:
    """Download the files of the layout `name` that `directory` doesn't have yet."""
    aliases = {key: layout.alias for key, layout in LAYOUTS.items() if layout.files}
    if name not in aliases:
        hints = (f"{a} is {key}." for key, a in aliases.items() if a and a[:3] in name.upper())
        hint = next(hints, suggest_nearest_name(name, aliases))
        raise Refusal(f"No data set {name!r}. {hint} There are {format_downloads()}.")
    if not origin.startswith(("http://", "https://")):
        raise Refusal(f"--mirror {origin!r} must start with https:// or http://.")
    refuse_protected_path(directory, "--out")
    layout = LAYOUTS[name]
    events.emit_note(f"{layout.title}\nLicence: {layout.license}\nCredit: {layout.credit}")
    with translate_resource_errors(directory), lock_file(directory / ".fetch.lock"):
        for path in layout.files:
            if not (target := directory / Path(path).name).exists():
                _download_file(f"{origin.rstrip('/')}/{path}", target)
    return layout


def _download_file(url: str, target: Path) -> None:
    """Write to a hidden file, which readers ignore, and rename it to `target` atomically."""
    partial, version = (target.with_name(f".{target.name}.{end}") for end in ("part", "version"))
    partial.touch()
    version.touch()
    sizes: list[int] = []

    def prepare_retry(error: BaseException) -> bool:
        status = getattr(error, "code", 500)
        if status == 416:  # The range starts at or after the end of the file.
            partial.write_bytes(b"")
        sizes.append(partial.stat().st_size)
        is_stalled = len(sizes) - sizes.index(max(sizes)) >= _MAX_ATTEMPTS_WITHOUT_PROGRESS
        is_transient = isinstance(error, _NETWORK_ERRORS) and (status == 416 or status >= 500)
        return is_transient and not is_stalled

    retry = Retrying(retry=retry_if_exception(prepare_retry), wait=wait_fixed(RETRY_DELAY_SECONDS))
    try:
        retry(_resume_download, url, partial, version, target.name)
    except _NETWORK_ERRORS as error:
        raise Refusal(
            f"Can't download {url}: {error}. Check the connection, then run the command again to "
            "resume the download."
        ) from None
    version.unlink()
    if target.suffix == ".zip" and not zipfile.is_zipfile(partial):
        partial.unlink()
        raise Refusal(f"The response of {url} is not a zip. Check for a proxy or a login page.")
    partial.replace(target)


def _resume_download(url: str, partial: Path, version: Path, title: str) -> None:
    """Append the rest of the file. With If-Range, a server whose file changed sends all of it."""
    offset, validator = partial.stat().st_size, version.read_text()
    headers = {"Range": f"bytes={offset}-"} if offset else {}
    headers |= {"If-Range": validator} if offset and validator else {}
    request = urllib.request.Request(url, headers=headers)
    with urllib.request.urlopen(request, timeout=READ_TIMEOUT_SECONDS) as response:
        if response.headers.get_content_type() == "text/html":
            raise Refusal(f"{url} sent a web page. Check for a proxy or a login page.")
        offset = offset if response.status == 206 else 0
        total = None if response.length is None else offset + response.length
        with (
            partial.open("ab" if offset else "wb") as file,
            events.track_progress(title, total, offset) as advance,
        ):
            version.write_text(response.headers["ETag"] or response.headers["Last-Modified"] or "")
            while block := response.read1(2**20):
                advance(file.write(block))
            if response.length:
                raise ConnectionError("the response is truncated")
