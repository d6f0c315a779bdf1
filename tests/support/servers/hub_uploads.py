"""Our imitation of the Hub, with repositories that can be made and committed to.

A test holds it to the truth, by running huggingface_hub's own upload and download against it.
"""

import base64
import hashlib
import json
import re
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any

from .hub import Hub, Storage, is_large, refusal
from .web import Reply, Request, files_below

ACTION = re.compile(r"/api/models/(.+?)/(preupload|commit|commits)/([^/?]+)")
LFS = re.compile(r"/(.+?)\.git/info/lfs/objects/(batch|complete|verify)")


def document(value: object, status: int = 200) -> Reply:
    return Reply(status, {"Content-Type": "application/json"}, json.dumps(value).encode())


def complaint(status: int, message: str) -> Reply:
    return document({"error": message}, status)


class WritableStorage(Storage):
    """It keeps what is put in it by path, and like S3 it refuses a header that is not signed."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.parts: dict[str, bytes] = {}

    def answer(self, request: Request) -> Reply:
        if request.method != "PUT":
            return super().answer(request)
        is_signed = request.query.get("Signature") == f"signed-{self.generation}"
        if not is_signed or {"authorization", "content-md5"} & set(request.headers):
            return Reply(403)
        digest = hashlib.md5(request.body)
        self.parts[request.path] = request.body
        return Reply(200, {"ETag": f'"{digest.hexdigest()}"'})


class WritableHub(Hub):
    """After its first commit, a branch is a link to a folder that never changes."""

    storage_class = WritableStorage
    storage: WritableStorage

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        # A larger file goes up in parts of this size.
        self.chunk_size = 6_000_000
        self.read_only: set[str] = set()
        self.large_files: dict[str, bytes] = {}
        # Each repository's commits, the latest first.
        self.history: dict[str, list[dict[str, str]]] = {}
        self.lock = threading.Lock()

    def answer(self, request: Request) -> Reply:
        found = ACTION.match(request.target) or LFS.match(request.target)
        if not found and request.method != "POST":
            return super().answer(request)
        action = found[2] if found else request.path
        has_token = request.headers.get("authorization") == f"Bearer {self.token}"
        if action != "complete" and not has_token:
            return complaint(401, "Invalid credentials in Authorization header")
        if not found:
            is_creation = action == "/api/repos/create"
            return (self.create if is_creation else self.validate)(json.loads(request.body))
        repository = found[1]
        if not (self.folder / repository).is_dir():
            return refusal(404, "RepoNotFound")
        if action == "commits":
            return document(self.history.get(repository, []))
        if repository in self.read_only:
            return complaint(403, "Forbidden: you must use a write token")
        if found.re is LFS:
            return self.lfs(repository, action, json.loads(request.body))
        if not (branch := self.folder / repository / found[3]).is_dir():
            return refusal(404, "RevisionNotFound")
        if action == "preupload":
            return self.modes(json.loads(request.body)["files"])
        with self.lock:
            return self.commit(repository, branch, list(map(json.loads, request.body.splitlines())))

    def create(self, asked: dict[str, Any]) -> Reply:
        repository = f"{asked['organization']}/{asked['name']}"
        address = {"url": f"{self.url}/{repository}"}
        if asked["organization"] in self.read_only:
            return complaint(403, "You don't have the rights to create a model there")
        with self.lock:
            if (branch := self.folder / repository / "main").exists():
                return document(address | {"error": "You already created this model repo"}, 409)
            branch.mkdir(parents=True)
            (branch / ".gitattributes").write_text("*.safetensors filter=lfs\n")
        if asked.get("visibility") == "private":
            self.private.add(repository)
        return document(address)

    def validate(self, asked: dict[str, Any]) -> Reply:
        if asked["content"].startswith("---\nbase_model: /"):
            return document({"errors": [{"message": '"base_model" is not a valid model id'}]}, 400)
        return document({})

    def modes(self, files: list[dict[str, Any]]) -> Reply:
        for each in files:
            assert len(base64.b64decode(each["sample"])) == min(each["size"], 512)
            each["uploadMode"] = "lfs" if is_large(Path(each["path"])) else "regular"
        return document({"files": [each | {"shouldIgnore": False} for each in files]})

    def lfs(self, repository: str, action: str, asked: dict[str, Any]) -> Reply:
        if action == "batch":
            return document({"objects": [self.actions(repository, it) for it in asked["objects"]]})
        oid = asked["oid"]
        paths = [f"/{oid}/{each['partNumber']}" for each in asked.get("parts", [])] or [f"/{oid}"]
        if action == "complete" or oid not in self.large_files:
            parts = [self.storage.parts.pop(path, b"") for path in paths]
            for part, said in zip(parts, asked.get("parts", []), strict=False):
                if said["etag"] != f'"{hashlib.md5(part).hexdigest()}"':
                    return complaint(400, "InvalidPart")
            if hashlib.sha256(whole := b"".join(parts)).hexdigest() != oid:
                return complaint(400, "The file's hash is not its oid")
            self.large_files[oid] = whole
        return document({})

    def actions(self, repository: str, file: dict[str, Any]) -> dict[str, Any]:
        oid, base = file["oid"], f"{self.url}/{repository}.git/info/lfs/objects"
        if oid in self.large_files:
            return file
        signed = f"{self.storage.url}/{oid}{{}}?Signature=signed-{self.storage.generation}"
        upload: dict[str, Any] = {"href": signed.format("")}
        if (count := -(-file["size"] // self.chunk_size)) > 1:
            parts = {f"{n:05}": signed.format(f"/{n}") for n in range(1, count + 1)}
            header = parts | {"chunk_size": str(self.chunk_size)}
            upload = {"href": f"{base}/complete", "header": header}
        return file | {"actions": {"upload": upload, "verify": {"href": f"{base}/verify"}}}

    def commit(self, repository: str, branch: Path, lines: list[dict[str, Any]]) -> Reply:
        header, parent = lines[0]["value"], self.commit_of(branch)
        if header.get("parentCommit", parent) != parent:
            return complaint(412, "A commit has happened since. Please refresh and try again.")
        files: dict[str, Path | bytes] = dict(files_below(branch))
        for line in lines[1:]:
            kind, file = line["key"], line["value"]
            if kind == "file" and not is_large(Path(file["path"])):
                files[file["path"]] = base64.b64decode(file["content"])
            elif kind == "lfsFile" and file["oid"] in self.large_files:
                files[file["path"]] = self.large_files[file["oid"]]
            elif kind == "deletedFile" and file["path"] in files:
                del files[file["path"]]
            else:
                return complaint(400, f"Cannot take this {kind}: {file['path']}")
        link = branch.with_name(".next")
        link.symlink_to(self.snapshot(branch, files))
        if not branch.is_symlink():
            self.commits[parent] = self.snapshot(branch, dict(files_below(branch)))
            shutil.rmtree(branch)
        link.replace(branch)
        commit = self.commit_of(branch)
        entry = {"id": commit, "title": header["summary"], "message": header["description"]}
        self.history.setdefault(repository, []).insert(0, entry)
        address = f"{self.url}/{repository}/commit/{commit}"
        return document({"commitOid": commit, "commitUrl": address})

    def snapshot(self, branch: Path, files: dict[str, Path | bytes]) -> Path:
        folder = Path(tempfile.mkdtemp(prefix=".", dir=branch.parent))
        for name, file in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(file, Path):
                (folder / name).hardlink_to(file)
            else:
                (folder / name).write_bytes(file)
        return folder
