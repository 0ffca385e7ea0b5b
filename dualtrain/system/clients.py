"""The fsspec client for an address, set up for many reads at once."""

import re
import urllib.request
from typing import Any
from urllib.parse import urlsplit

import fsspec

from dualtrain.errors import UserError
from dualtrain.redaction import HIDDEN
from dualtrain.system.addresses import checked, is_http, is_remote

MOST_CONNECTIONS = 256
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}


def client(address: str, *, writing: bool = False) -> tuple[Any, str]:
    """The file system, which fsspec keeps for each process, and the address as that names it."""
    address = checked(address)
    if not is_remote(address):
        return fsspec.filesystem("file"), address
    if re.search(rf"[/=?&]{HIDDEN}($|[@&])", address):
        raise UserError(
            f"{address} is stored without its token or password. Give the whole address again, in data.path or "
            "--input, or put the credentials into fsspec's configuration."
        )
    protocol = address.partition("://")[0]
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        remedy = f"pip install 'dualtrain[{_EXTRAS[protocol]}]'" if protocol in _EXTRAS else str(error)
        raise UserError(f"{address} needs a package that is not installed: {remedy}") from None
    except ValueError:
        raise UserError(f"{address}: fsspec knows no protocol {protocol}. Use gs, s3, https or a path.") from None
    filesystem, path = fsspec.core.url_to_fs(address, **_options(protocol, writing))
    return filesystem, address if is_http(address) else path


def signed_url(address: str, valid_seconds: int) -> str | None:
    """A URL that gives an S3 file without credentials. None behind a proxy, which only the S3 client would use."""
    if _configured("http", "https"):
        return None  # Those settings may hold a token that is meant for another host.
    options = _options("s3", writing=False)
    # Left to itself, botocore signs URLs in a form that newer buckets refuse.
    options["config_kwargs"].setdefault("signature_version", "s3v4")
    filesystem, path = fsspec.core.url_to_fs(address, **options)
    url = filesystem.sign(path, expiration=valid_seconds)
    scheme, host, *_ = urlsplit(url)
    has_proxy = scheme in urllib.request.getproxies() and not urllib.request.proxy_bypass(host)
    return None if has_proxy or options["config_kwargs"].get("proxies") else url


def signed_url_client() -> Any:
    """An HTTP client that sends a URL exactly as it was signed."""
    return fsspec.filesystem("http", encoded=True, **_options("http", writing=False))


def _options(protocol: str, writing: bool) -> dict[str, Any]:
    """What the user has set in fsspec's own configuration takes precedence."""
    options: dict[str, Any] = {"use_listings_cache": False}
    if protocol in ("s3", "s3a"):
        own = _configured("s3", "s3a").get("config_kwargs", {})
        # botocore's retries save the other parts of an upload. For a read they only lengthen our pauses.
        retries = {} if writing else {"retries": {"total_max_attempts": 1}}
        options["config_kwargs"] = {"max_pool_connections": MOST_CONNECTIONS, **retries, **own}
    elif protocol in ("http", "https"):
        options["get_client"] = _http_session
    return options


def _configured(*protocols: str) -> dict[str, Any]:
    return {key: value for protocol in protocols for key, value in fsspec.config.conf.get(protocol, {}).items()}


async def _http_session(**options: Any) -> Any:
    import aiohttp

    defaults: dict[str, Any] = {
        "connector": aiohttp.TCPConnector(limit=MOST_CONNECTIONS),
        "timeout": aiohttp.ClientTimeout(sock_connect=10, sock_read=30),
        "headers": {"Accept-Encoding": "identity"},
        "raise_for_status": _refuse_whole_file,
    }
    return aiohttp.ClientSession(**defaults | options)


async def _refuse_whole_file(response: Any) -> None:
    """fsspec would take a whole shard into memory, and hand it over as the range that was asked for."""
    wanted = response.request_info.headers.get("Range")
    if wanted and response.status == 200 and wanted != f"bytes=0-{(response.content_length or 0) - 1}":
        response.close()
        raise OSError("the server ignores Range requests; use one that serves them, or download the files")
