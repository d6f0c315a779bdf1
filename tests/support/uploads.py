"""Remote folders to write to, as each service's own client sees them."""

import json
import subprocess
import uuid

import numpy as np
from safetensors.numpy import load, save

from . import BINARY, run
from .remote import INDEX, matrix, write_all
from .servers.web import files_below

MARKER = ".safetfs.upload"


class InBucket:
    """`server` is a relay, which only safetfs goes through."""

    def __init__(self, scheme, store, server):
        self.scheme, self.store, self.server, self.storage = scheme, store, server, server
        self.prefix = f"{uuid.uuid4().hex} +é%41/"
        self.url = f"{scheme}://models/{self.prefix[:-1]}"

    def put(self, files):
        for name, data in files.items():
            self.store.put(f"models/{self.prefix}{name}", data)

    def files(self):
        client, start = self.store.client, len(self.prefix)
        if self.scheme == "az":
            box = client.get_container_client("models")
            keys = box.list_blob_names(name_starts_with=self.prefix)
            return {key[start:]: box.download_blob(key).readall() for key in keys}
        listed = client.list_objects_v2(Bucket="models", Prefix=self.prefix).get("Contents", [])
        keys = [each["Key"] for each in listed if not each["Key"].endswith("/")]
        return {
            it[start:]: client.get_object(Bucket="models", Key=it)["Body"].read() for it in keys
        }

    def unfinished(self):
        """The keys of uploads that are neither complete nor aborted. Azure has no such thing."""
        if self.scheme == "az":
            return []
        listed = self.store.client.list_multipart_uploads(Bucket="models").get("Uploads", [])
        return [each["Key"] for each in listed if each["Key"].startswith(self.prefix)]


class OnHub:
    scheme, url = "hf", "hf://org/model"

    def __init__(self, hub):
        self.server, self.storage = hub, hub.storage
        self.branch = hub.folder / "org/model/main"

    def put(self, files):
        for name in files:
            (self.branch / name).unlink(missing_ok=True)
        write_all(self.branch, files)

    def files(self):
        return {name: it for name, it in files_in(self.branch).items() if name != ".gitattributes"}

    def unfinished(self):
        return []


def files_in(folder):
    return {name: path.read_bytes() for name, path in files_below(folder).items()}


def model_files(version, shards=2, mebibytes=0):
    """A model whose every file tells its version. Each shard has that many MiB more."""
    files = {"config.json": json.dumps({"version": version}).encode()}
    files["tokenizer.json"] = json.dumps({"of": version}).encode()
    names = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    homes = {}
    for number, name in enumerate(names if shards > 1 else ["model.safetensors"]):
        tensors = {f"t{number}": np.full(4, version, np.int32)}
        tensors |= {f"u{number}": matrix(version + number, mebibytes)} if mebibytes else {}
        files[name] = save(tensors)
        homes |= dict.fromkeys(tensors, name)
    return files | ({INDEX: json.dumps({"weight_map": homes}).encode()} if shards > 1 else {})


def model_at(folder, *words, **options):
    write_all(folder, model_files(*words, **options))
    return folder


def version_of(files):
    """What a loader would get: `None` if it fails at once. All that it could read has to agree."""
    if INDEX in files:
        assert set(json.loads(files[INDEX])["weight_map"].values()) <= set(files)
    if "config.json" not in files:
        return None
    version = json.loads(files["config.json"])["version"]
    assert json.loads(files["tokenizer.json"]) == {"of": version}
    weights = [load(data) for name, data in files.items() if name.endswith(".safetensors")]
    firsts = {int(it[0]) for each in weights for name, it in each.items() if name[0] == "t"}
    assert firsts == {version}
    assert INDEX in files or "model.safetensors" in files
    return version


def converted_locally(source, *words, name="local"):
    run("convert", source, source.with_name(name), *words)
    return files_in(source.with_name(name))


def failure(*words, expected=(), code=1):
    said = run("convert", *words, code=code).stderr
    assert "\nhint: " in said
    for text in expected:
        assert text in said, said
    return said


def started(*words):
    command = [BINARY, "convert", *map(str, words)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def is_part(request):
    """Whether it carries a large part of a file."""
    return request.method == "PUT" and int(request.headers.get("content-length", 0)) > 1 << 19


def is_completion(request):
    """Whether it makes an object of parts, or a commit."""
    if request.method == "POST":
        return "uploadId" in request.query or "/commit/" in request.path
    return request.query.get("comp") == "blocklist"


def first(count, is_wanted, act):
    """A hook for a server that gives the first requests of a kind to `act`, and lists those."""

    def hook(request, *reply):
        if is_wanted(request) and next(turns, None) is not None:
            hook.seen.append(request)
            return act(request, *reply)
        return None

    turns, hook.seen = iter(range(count)), []
    return hook
