"""An imitation of the Hugging Face Hub, with large files behind signed redirects."""

import hashlib
import json
import re
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote

from .web import Reply, Request, Web, file_reply, files_below, tag_of

API = re.compile(r"/api/(?:models/|(?=datasets|spaces))(.+?)/(revision|tree)/([^/?]+)")
RESOLVE = re.compile(r"/(api/resolve-cache/)?(.+?)/resolve/([^/]+)/([^?]+)")


def is_large(path: Path) -> bool:
    return path.suffix in (".safetensors", ".gguf")


def digest_of(path: Path) -> str:
    """It stands for a digest of the contents, which would take long for a large model."""
    return hashlib.sha256(tag_of(path).encode()).hexdigest()[: 64 if is_large(path) else 40]


def refusal(status: int, code: str) -> Reply:
    return Reply(status, {"X-Error-Code": code})


class Storage(Web):
    """Where the redirects lead. Raising `generation` makes all earlier addresses expire."""

    generation = 1

    def answer(self, request: Request) -> Reply:
        if request.query.get("Signature") != f"signed-{self.generation}":
            return Reply(403, body=f"<Error>{request.target}</Error>".encode())
        return super().answer(request)


class Hub(Web):
    """Its repositories are folders such as `org/name`, each with a folder for each revision."""

    storage_class = Storage

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.storage, self.token, self.page_size = self.storage_class(folder), "hf_right", 1000
        self.private: set[str] = set()
        self.gated: set[str] = set()
        self.renamed: dict[str, str] = {}
        self.commits: dict[str, Path] = {}

    def __enter__(self) -> Self:
        self.storage.__enter__()
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        self.storage.__exit__()
        super().__exit__()

    def commit_of(self, folder: Path) -> str:
        files = [(name, digest_of(path)) for name, path in files_below(folder).items()]
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = folder.resolve()
        return commit

    def answer(self, request: Request) -> Reply:
        if found := RESOLVE.match(request.target):
            is_cached, repository, revision, name = found.groups()
        elif found := API.match(request.target):
            repository, name, revision = found.groups()
        else:
            return Reply(404)
        if repository in self.renamed:
            target = request.target.replace(repository, self.renamed[repository], 1)
            return Reply(307, {"Location": target})
        given = request.headers.get("authorization")
        if given not in (None, f"Bearer {self.token}"):
            return Reply(401)
        if not (self.folder / repository).is_dir() or (repository in self.private and not given):
            return refusal(404 if given else 401, "RepoNotFound")
        folder = self.commits.get(revision, self.folder / repository / revision)
        if not folder.is_dir():
            return refusal(404, "RevisionNotFound")
        commit = revision if revision in self.commits else self.commit_of(folder)
        if found.re is API:
            return self.document(request, name, commit, repository in self.private)
        if repository in self.gated and not given:
            return refusal(401, "GatedRepo")
        return self.resolve(request, folder / unquote(name), commit, bool(is_cached))

    def document(self, request: Request, kind: str, commit: str, is_private: bool) -> Reply:
        if kind == "revision":
            about = {"id": "a/b", "sha": commit, "lastModified": "2025-01-02T03:04:05.000Z"}
            return Reply(200, body=json.dumps(about | {"private": is_private}).encode())
        entries: list[dict[str, object]] = []
        for name, path in files_below(self.commits[commit]).items():
            size, digest = path.stat().st_size, digest_of(path)
            large = {"lfs": {"oid": digest, "size": size, "pointerSize": 130}}
            entry = {"type": "file", "path": name, "size": size, "oid": digest[:40]}
            entries.append(entry | large if is_large(path) else entry)
        start = int(request.query.get("cursor", 0))
        end = start + self.page_size
        link = f'<{self.url}{request.path}?recursive=true&cursor={end}>; rel="next"'
        headers = {"Link": link} if end < len(entries) else {}
        return Reply(200, headers, json.dumps(entries[start:end]).encode())

    def resolve(self, request: Request, path: Path, commit: str, is_cached: bool) -> Reply:
        if not path.is_file():
            return refusal(404, "EntryNotFound")
        if is_cached:
            reply = file_reply(path, request.span)
            reply.headers |= {"X-Repo-Commit": commit, "ETag": f'"{digest_of(path)}"'}
            return reply
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{digest_of(path)}"'}
        if not is_large(path):
            return Reply(307, headers | {"Location": f"/api/resolve-cache{request.target}"})
        # A signature that was made for one range is good for no other.
        signature = f"signed-{request.headers.get('range', self.storage.generation)}"
        where = f"{self.storage.url}/{quote(str(path.relative_to(self.folder)))}"
        headers["X-Linked-Size"] = str(path.stat().st_size)
        return Reply(302, headers | {"Location": f"{where}?Signature={signature}"})
