"""Who may use the server."""

import hmac
import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from ft.tools.serve.protocol import ApiError


@dataclass(frozen=True)
class Access:
    """Without a key, no foreign web page may use it: not from its own origin, nor by a name that it points here."""

    api_key: str | None = None
    host: str = "localhost"  # as the user gave it
    is_loopback: bool = True

    def check(self, headers: Mapping[str, str]) -> None:
        if self.api_key:
            given = headers.get("authorization", "").encode("latin-1")
            if not hmac.compare_digest(given, f"Bearer {self.api_key}".encode()):
                raise ApiError(401, "The API key is missing or wrong.", None, "invalid_api_key")
            return
        host = _host_name(f"//{headers.get('host', self.host)}")
        if self.is_loopback and not self._is_local(host):
            raise ApiError(403, "Without an API key, this server answers only to `localhost`.", None, "foreign_host")
        if "origin" in headers:
            origin = _host_name(headers["origin"])
            if not (origin and (origin == host or self._is_local(origin))):
                raise ApiError(403, "Without an API key, this server answers no other site.", None, "foreign_origin")

    def _is_local(self, name: str) -> bool:
        try:
            return ipaddress.ip_address(name).is_loopback
        except ValueError:
            return name in ("localhost", self.host.lower())


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
