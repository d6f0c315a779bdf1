"""A proxy that plays the one host which it is asked to reach, so that nothing leaves loopback."""

import ssl
from pathlib import Path

import trustme

from .web import Handler, Web


class Tunnel(Web):
    def __init__(self, folder: Path, host: str) -> None:
        super().__init__(folder)
        self.RequestHandlerClass, self.issuer = TunnelHandler, folder / "tunnel-issuer.pem"
        authority, self.tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.cert_pem.write_to_path(self.issuer)
        authority.issue_cert(host).configure_cert(self.tls)


class TunnelHandler(Handler):
    server: Tunnel

    def do_CONNECT(self) -> None:
        self.send_response(200)
        self.end_headers()
        with self.server.tls.wrap_socket(self.connection, server_side=True) as inner:
            Handler(inner, self.client_address, self.server)
        self.close_connection = True
