import hashlib
import http.server
import json
import os
import re
import threading

import pytest
from huggingface_hub import constants

from draftlane.errors import NoSuchFileError
from draftlane.lanes.adapter import Adapter
from draftlane_runtime.errors import ModelError
from draftlane_runtime.loading.checkpoint import find_checkpoint

COMMIT = "c" * 40
NAME = "team/model"


class Mirror(http.server.BaseHTTPRequestHandler):
    """Serves files by name, and lists nothing. A number in place of a file's bytes is the status to answer with."""

    def do_HEAD(self):
        body = self.server.files.get(re.sub(f"/{NAME}/resolve/({COMMIT}|main)/", "", self.path), 404)
        if self.path in (f"/api/models/{NAME}", f"/api/models/{NAME}/revision/main"):
            body = json.dumps({"id": NAME, "sha": COMMIT}).encode()
        if self.server.trouble == "silence":
            self.server.ending.wait(20)
        body = self.server.trouble if isinstance(self.server.trouble, int) else body
        status, body = (body, b"") if isinstance(body, int) else (200, body)
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        if status == 200:
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
        elif status == 404 and self.server.explains:
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def files(mirror):
    return mirror.files


@pytest.fixture(params=[False, True], ids=["bare 404", "the hub's 404"])
def mirror(request, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as mirror:
        mirror.explains = request.param
        mirror.trouble = None
        mirror.ending = threading.Event()
        threading.Thread(target=mirror.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{mirror.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode()
        mirror.files = {
            "config.json": b"{}",
            "tokenizer.json": b"[]",
            "model.safetensors.index.json": index,
            "1.safetensors": b"one",
            "2.safetensors": b"two",
        }
        threads = set(threading.enumerate())
        yield mirror
        mirror.trouble = 404
        mirror.ending.set()
        for thread in set(threading.enumerate()) - threads:
            if "find" in thread.name:  # an abandoned search would go on to the real hub
                thread.join()
        mirror.shutdown()


def fetch(revision=None):
    checkpoint = find_checkpoint(NAME, revision)
    checkpoint.fetch_weights(lambda *_: None)
    assert checkpoint.revision == COMMIT
    return {str(file.relative_to(checkpoint.folder)): file.read_bytes() for file in checkpoint.folder.rglob("*.*")}


def test_a_mirror_that_lists_nothing_supplies_a_model_which_then_opens_offline(files, monkeypatch):
    assert fetch() == files
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch() == files


@pytest.mark.parametrize(
    ("file", "status", "cause"),
    [
        ("generation_config.json", 403, "(?s)did not supply.*403"),
        ("config.json", 404, "no config.json"),
        ("2.safetensors", 404, "no 2.safetensors"),
    ],
)
def test_a_file_that_is_withheld_or_missing_is_an_error(files, file, status, cause):
    files[file] = status
    with pytest.raises(ModelError, match=cause):
        fetch()


def test_offline_a_model_that_was_never_fetched_is_an_error(files, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="did not supply"):
        fetch()


@pytest.mark.timeout(15)
@pytest.mark.parametrize("revision", [None, COMMIT])
@pytest.mark.parametrize("trouble", [429, "silence"])
def test_a_cached_model_starts_whatever_the_hub_does(mirror, monkeypatch, trouble, revision):
    fetch(revision)
    monkeypatch.setattr("draftlane_runtime.loading.checkpoint.HUB_SECONDS", 0.2, raising=False)
    mirror.trouble = trouble
    assert fetch(revision) == mirror.files


def test_a_model_that_is_only_partly_cached_does_not_start_without_the_hub(mirror, tmp_path):
    fetch()
    next(tmp_path.rglob("2.safetensors")).unlink()
    mirror.trouble = 403
    with pytest.raises(ModelError, match="did not supply"):
        fetch()


def test_it_fetches_every_file_that_transformers_would_prefer(files):
    files["tokenizer_config.json"] = json.dumps({"fast_tokenizer_files": ["tokenizer.4.0.0.json"]}).encode()
    files |= dict.fromkeys(
        ("tokenizer.4.0.0.json", "additional_chat_templates/default.jinja", "model.safetensors"), b"x"
    )
    assert files.keys() - fetch().keys() == {"model.safetensors.index.json", "1.safetensors", "2.safetensors"}


def test_a_cache_that_cannot_be_written_is_named_with_the_cure(files, tmp_path):
    user = os.geteuid()
    tmp_path.chmod(0o555)
    with pytest.raises(ModelError):  # so that nothing is left to import
        find_checkpoint("team/absent", None)
    os.seteuid(user or 65532)  # root may write anywhere
    try:
        with pytest.raises(ModelError, match=r"is not writable by user \d+.*HF_HOME.*fsGroup"):
            fetch()
    finally:
        os.seteuid(user)


def test_an_adapter_on_the_hub_is_the_same_as_in_a_folder(files, tmp_path):
    with pytest.raises(NoSuchFileError, match="the hub did not supply it as an adapter"):
        Adapter("a", "team/another")
    files |= {"adapter_config.json": b'{"r": 1}', "adapter_model.safetensors": b"weights"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert Adapter("a", NAME).digest == Adapter("a", str(tmp_path)).digest
