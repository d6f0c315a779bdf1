"""A server in front of a real one, so that its traffic can be counted, slowed and broken."""

from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from .web import Reply, Request, Web

NOT_PASSED_ON = {"connection", "date", "expect", "keep-alive", "server", "transfer-encoding"}


class Relay(Web):
    """It passes on the `Host` that it was sent, so signatures hold."""

    def __init__(self, behind: str) -> None:
        super().__init__(Path())
        self.behind = urlsplit(behind)
        self.url += self.behind.path

    def answer(self, request: Request) -> Reply:
        headers = {name: it for name, it in request.headers.items() if name not in NOT_PASSED_ON}
        with closing(HTTPConnection(self.behind.netloc)) as connection:
            connection.request(request.method, request.target, request.body or None, headers)
            response = connection.getresponse()
            body = response.read()
        request.sent = len(body)
        kept = [pair for pair in response.getheaders() if pair[0].lower() not in NOT_PASSED_ON]
        return Reply(response.status, {name.title(): it for name, it in kept}, body)
