"""TLS for gRPC, from PEM files."""

import ssl
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import grpc

from draftlane_proto.errors import DraftlaneError

File = str | PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Tls:
    """The files for TLS.

    A client needs `ca`, and a service needs its own `cert` and `key`. With all three, each end verifies the other.
    """

    ca: File | None = None
    """The authority that signed the other end's certificate."""
    cert: File | None = None
    key: File | None = None

    def __post_init__(self) -> None:
        """Checks the files now, since gRPC would report a bad one only as a failure to connect."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if bool(self.cert) != bool(self.key):
            raise DraftlaneError("a TLS certificate and its key must be given together")
        try:
            if self.ca:
                what = f"{self.ca} as a certificate authority"
                context.load_verify_locations(self.ca)
            if self.cert:
                what = f"{self.cert} and {self.key} as a certificate and its unencrypted key"
                context.load_cert_chain(self.cert, self.key, password="")
        except OSError as error:
            raise DraftlaneError(f"cannot read {what}: {error.strerror}") from None

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(_read(self.ca), _read(self.key), _read(self.cert))

    def server_credentials(self) -> grpc.ServerCredentials:
        key = _read(self.key)
        cert = _read(self.cert)
        if not (key and cert):
            raise DraftlaneError("a service needs a certificate and a key of its own for TLS")
        return grpc.ssl_server_credentials([(key, cert)], _read(self.ca), require_client_auth=bool(self.ca))


def _read(file: File | None) -> bytes | None:
    return Path(file).read_text("utf-8-sig").encode() if file else None
