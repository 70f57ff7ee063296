"""A site's way out through the proxy in HTTPS_PROXY, which sees only encrypted bytes.

No message holds any part of its address: a stray character makes a password parse as a port.
"""

import socket
import urllib.request

from python_socks import ProxyError
from python_socks.async_.asyncio import Proxy
from websockets.uri import parse_uri

from ...errors import FederationError, OptionError

_SECONDS_TO_ANSWER = 10
_PROXY = "proxy in HTTPS_PROXY"


class ProxyFailure(ConnectionError):
    """It may pass, so the site tries again."""


async def tunnel_to(server: str) -> socket.socket | None:
    """Return a socket that leads to the server, or None if it is to be dialled directly."""
    target, proxy = parse_uri(server), urllib.request.getproxies().get("https")
    if not (target.secure and proxy) or urllib.request.proxy_bypass(f"{target.host}:{target.port}"):
        return None
    try:
        through = Proxy.from_url(proxy if "://" in proxy else f"http://{proxy}")
        return await through.connect(target.host, target.port, _SECONDS_TO_ANSWER)
    except ValueError:
        raise OptionError(
            "HTTPS_PROXY takes an address such as http://proxy.example.org:3128, or "
            "http://USER:PASSWORD@proxy.example.org:3128. In a password, write a sign such as # or "
            "/ by its code, %23 or %2F."
        ) from None
    except OSError:
        raise ProxyFailure(f"the {_PROXY} does not answer") from None
    except ProxyError as error:
        status = error.error_code
    if status in (401, 407):
        raise FederationError(
            f"The {_PROXY} wants a user and a password, and did not get the right ones. Set "
            "HTTPS_PROXY to http://USER:PASSWORD@HOST:PORT."
        )
    if status == 403:
        raise FederationError(
            f"The {_PROXY} forbids {server}. Many proxies allow only port 443. Have its "
            "administrator allow the server, or list the server in NO_PROXY to dial it directly."
        )
    raise ProxyFailure(f"the {_PROXY} did not reach it")
