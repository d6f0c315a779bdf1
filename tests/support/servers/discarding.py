"""An S3 that holds uploads to Amazon's limits, and keeps only their sizes."""

import re
from pathlib import Path

from .bucket import complaint
from .web import Reply, Request, Web

MOST_PARTS, SMALLEST_PART, LARGEST_PART = 10_000, 5 << 20, 5 << 30


class Discarding(Web):
    """It takes single objects and checks no signature. It serves `folder`, and lists nothing."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.discards = True
        # The sizes of the parts that have arrived, by number.
        self.parts: dict[int, int] = {}
        self.writer = ""
        # The size of the object, once it is complete.
        self.size: int | None = None

    def answer(self, request: Request) -> Reply:
        match request.method, request.query:
            case "GET", _ if request.span:
                return super().answer(request)
            case "GET", _:
                return Reply(200, body=b"<Result><IsTruncated>false</IsTruncated></Result>")
            case "HEAD", _ if self.size is not None:
                about = {"Content-Length": str(self.size), "x-amz-meta-safetfs": self.writer}
                return Reply(200, about | {"ETag": '"whole"'})
            case "PUT", {"partNumber": number}:
                copied = re.findall(r"\d+", request.headers.get("x-amz-copy-source-range", ""))
                size = int(copied[1]) + 1 - int(copied[0]) if copied else request.received
                if int(number) > MOST_PARTS or size > LARGEST_PART:
                    return complaint(400, "InvalidArgument")
                self.parts[int(number)] = size
                return Reply(200, {"ETag": '"part"'}, b"<Result><ETag>part</ETag></Result>")
            case "POST", {"uploadId": _}:
                sizes = [self.parts[int(n)] for n in re.findall(rb"Number>(\d+)", request.body)]
                if any(size < SMALLEST_PART for size in sizes[:-1]):
                    return complaint(400, "EntityTooSmall")
                self.size = sum(sizes)
                return Reply(200, body=b"<Result><ETag>whole</ETag></Result>")
            case "POST", _:
                self.parts, self.writer = {}, request.headers["x-amz-meta-safetfs"]
                return Reply(200, body=b"<Result><UploadId>1</UploadId></Result>")
            case "DELETE", _:
                return Reply(204)
        return Reply(404)
