"""An imitation of S3, for what a real server cannot be made to do. botocore checks signatures."""

import re
from pathlib import Path
from urllib.parse import quote_plus

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from .web import Reply, Request, Web, files_below, tag_of

KEY, SECRET = "test", "secret-of-the-test"
SIGNED = re.compile(r"Credential=([^/]+)/\d+/([^/]+)/.*SignedHeaders=([^,]+), ?Signature=(\w+)")


def complaint(status: int, code: str, **headers: str) -> Reply:
    return Reply(status, headers, f"<Error><Code>{code}</Code></Error>".encode())


class Bucket(Web):
    """Each subfolder is a bucket."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.region, self.page_size, self.public = "us-east-1", 1000, {"public"}
        # For Google's storage, which takes a token in place of a signature.
        self.token: str | None = None
        # Keys that listings have, though no file could.
        self.extra_keys: list[str] = []

    def put(self, key: str, data: bytes) -> None:
        """`key` begins with its bucket."""
        path = self.folder / key
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_bytes(data)

    def answer(self, request: Request) -> Reply:
        bucket, _, key = request.path.lstrip("/").partition("/")
        if refused := self.check(request, bucket):
            return refused
        if not (self.folder / bucket).is_dir():
            return complaint(404, "NoSuchBucket")
        if not key:
            return self.listing(self.folder / bucket, request.query)
        reply = super().answer(request)
        return complaint(404, "NoSuchKey") if reply.status == 404 else reply

    def check(self, request: Request, bucket: str) -> Reply | None:
        given = request.headers.get("authorization")
        if given == f"Bearer {self.token}" or (given is None and bucket in self.public):
            return None
        if not (found := SIGNED.search(given or "")):
            return complaint(403, "AccessDenied")
        key, region, names, signature = found.groups()
        if region != self.region:
            return complaint(400, "WrongRegion", **{"x-amz-bucket-region": self.region})
        headers = {name: request.headers[name] for name in names.split(";")}
        theirs = AWSRequest(request.method, self.url + request.target, headers)
        theirs.context["timestamp"] = request.headers["x-amz-date"]
        signer = S3SigV4Auth(Credentials(KEY, SECRET), "s3", region)
        text = signer.string_to_sign(theirs, signer.canonical_request(theirs))
        is_right = (key, signature) == (KEY, signer.signature(text, theirs))
        return None if is_right else complaint(403, "SignatureDoesNotMatch")

    def listing(self, bucket: Path, query: dict[str, str]) -> Reply:
        files = {
            key: (path.stat().st_size, tag_of(path)) for key, path in files_below(bucket).items()
        }
        files |= dict.fromkeys(self.extra_keys, (1, '"extra"'))
        keys = sorted(key for key in files if key.startswith(query.get("prefix", "")))
        start = int(query.get("continuation-token", "+0=")[:-1])
        end = start + self.page_size
        contents = "".join(
            f"<Contents><Key>{quote_plus(key)}</Key><Size>{files[key][0]}</Size>"
            f"<ETag>{files[key][1]}</ETag><LastModified>2025-01-02T03:04:05.000Z</LastModified>"
            "</Contents>"
            for key in keys[start:end]
        )
        xml = (
            f"<ListBucketResult><IsTruncated>{str(end < len(keys)).lower()}</IsTruncated>"
            f"<NextContinuationToken>+{end}=</NextContinuationToken>{contents}"
            "<EncodingType>url</EncodingType></ListBucketResult>"
        )
        return Reply(200, body=xml.encode())
