"""What may be fetched and what may be stored. Nothing here needs the HTTP client."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import quote, unquote

AGENT = "imgparquet"

# Python takes these for global: protocol assignments, and the address at which Azure's hosts serve their guests.
_NOT_PUBLIC = (ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32"))
_NAT64, _GLOBAL_UNICAST = ip_network("64:ff9b::/96"), ip_network("2000::/3")

_SECRET = re.compile(
    r"(x-(amz|goog|oss|cos|tos|bz)-|q-|oauth_|x-)?(signature|sig|credential|security-token|hmac)"
    r"|(aws|oss)accesskeyid|googleaccessid|key-pair-id|q-ak|temp_url_sig|hdn(ts|ea)"
    r"|_*((access|auth|api|id|oauth|private|refresh|session)[-_]?)?token_*|(api|access|auth|secret)[-_]?key"
    r"|(client[-_]?)?secret|password|passwd|pwd|auth|authorization|jwt"
)
# These go with a signature. Without them, a URL that is signed again keeps its path.
_PART_OF_SIGNATURE = re.compile(
    r"x-(amz|goog|oss|cos|tos)-(algorithm|date|expires|signedheaders|signature-version)|expires|policy|keyname"
    r"|q-(sign-algorithm|sign-time|key-time|header-list|url-param-list)|temp_url_expires"
    r"|s(v|s|rt|p|e|t|pr|r|i|ip|koid|ktid|kt|ke|ks|kv)"
)
_URL_IN_TEXT = re.compile(r"[a-z][a-z0-9+.-]{0,15}:(?://|\\/\\/)[^\s\"<>]+", re.IGNORECASE)
_USER = re.compile(r"^([^/?#]*//|[^/?#]*\\/\\/|)[^/?#]*@")
# A password that holds an unescaped "/" or "#" makes a URL invalid, and its rejection is stored too.
_RAW_PASSWORD = re.compile(r"^([^/?#]*//)[^/:@\[?#]+:(?![0-9]*(?:[/?#]|$))[^@]*@")
_SEPARATOR = re.compile(r"(&amp;|\\u0026|[&;?])")  # also as HTML and JSON spell it
_MAX_NESTING = 4

_OPT_OUTS = ("noai", "noimageai")
_DIRECTIVES_WITH_VALUES = ("unavailable_after", "max-snippet", "max-image-preview", "max-video-preview")
_AGENT_PREFIX = re.compile(r"\s*([a-z*][\w.-]*)\s*:")


@dataclass(frozen=True)
class WebOptions:
    timeout: float
    connections: int
    allow_private: bool


def is_public(address: str) -> bool:
    """Whether an IP address belongs to the open internet. One that wraps an IPv4 address is judged by that."""
    parsed = ip_address(address.partition("%")[0])
    if isinstance(parsed, IPv6Address):
        inner = (
            IPv4Address(parsed.packed[12:]) if parsed in _NAT64 else parsed.ipv4_mapped or parsed.sixtofour
        )
        return is_public(str(inner)) if inner else parsed.is_global and parsed in _GLOBAL_UNICAST
    return parsed.is_global and not parsed.is_multicast and not any(parsed in net for net in _NOT_PUBLIC)


def storable_url(url: str, depth: int = 0) -> str:
    """Drop a URL's user, password, signature and tokens, and change nothing else."""
    url, _, fragment = parts = _RAW_PASSWORD.sub(r"\1", _USER.sub(r"\1", url)).partition("#")
    start, mark, query = url.partition("?")
    kept = [_without_secret_parameters(text, depth) for text in (query, fragment)]
    if kept == [query, fragment]:
        return "".join(parts)
    return start + (mark + kept[0]) * bool(kept[0]) + f"#{kept[1]}" * bool(kept[1])


def storable_text(text: str) -> str:
    """Apply `storable_url` to each URL in any text."""
    return _URL_IN_TEXT.sub(lambda match: storable_url(match[0]), text) if "/" in text else text


def _without_secret_parameters(query: str, depth: int) -> str:
    if not query:
        return query
    pieces = ["", *_SEPARATOR.split(query)]
    separators, parameters = pieces[::2], pieces[1::2]
    names = [
        unquote(parameter.partition("=")[0]).lower() if "=" in parameter else "" for parameter in parameters
    ]
    is_signed = any(map(_SECRET.fullmatch, names))
    kept = []
    for separator, parameter, name in zip(separators, parameters, names, strict=True):
        if is_signed and (_SECRET.fullmatch(name) or _PART_OF_SIGNATURE.fullmatch(name)):
            continue
        # A resizing service takes the whole URL of the original as a parameter.
        key, _, value = parameter.partition("=")
        is_url = depth < _MAX_NESTING and "://" in (inner := unquote(value))
        if is_url and (stripped := storable_url(inner, depth + 1)) != inner:
            parameter = f"{key}={quote(stripped, safe='')}"
        kept += [separator, parameter]
    return "".join(kept[1:])


def opt_out(headers: Iterable[str]) -> str | None:
    """Return the directive among these X-Robots-Tag values that forbids training, unless it names another agent."""
    for header in headers:
        applies = True
        for directive in header.lower().split(","):
            if (agent := _AGENT_PREFIX.match(directive)) and agent[1] not in _DIRECTIVES_WITH_VALUES:
                applies, directive = agent[1] in (AGENT, "*"), directive[agent.end() :]
            for word in re.split(r"[\s;\"]+", directive):
                if applies and word in _OPT_OUTS:
                    return word
    return None


def seconds_to_wait(retry_after: str, now: float) -> float:
    """Read a Retry-After header, which is seconds or a date. One that is neither asks for nothing."""
    if re.fullmatch(r"\s*[0-9]+(\.[0-9]*)?\s*", retry_after):
        return float(retry_after)
    try:
        date = parsedate_to_datetime(retry_after)
        return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now)
    except (ValueError, OverflowError):
        return 0.0
