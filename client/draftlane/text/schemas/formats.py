"""The string formats that are enforced, each as a regex for the whole string. Any other format is only a note."""

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MONTH_AND_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_HOUR_AND_MINUTE})"

_TIME_SPAN = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_DATE_SPAN = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"

_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_MAIL_WORD = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_MAIL_WORD}(?:\.{_MAIL_WORD})*@(?:{_LABEL}\.)+{_LABEL}"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_IPV4_PREFIX = f"{_IPV4}/(?:3[0-2]|[12]?[0-9])"


def _groups(count: int) -> str:
    """A pattern for up to `count` groups of an IPv6 address."""
    return f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{0,{count - 1}}})?" if count else ""


_SHORT_IPV6 = "|".join(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))
_IPV6 = f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{7}}|{_SHORT_IPV6}|::(?:ffff:)?{_IPV4})"
_IPV6_PREFIX = f"{_IPV6}/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"

_URI_PLAIN = f"(?:[A-Za-z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}})"
_URI_TEXT = f"(?:{_URI_PLAIN}|[:@])"
_AUTHORITY = rf"(?:(?:{_URI_PLAIN}|:)*@)?(?:{_URI_PLAIN}*|\[{_IPV6}\])(?::[0-9]*)?"
_URI_PATH = f"(?://{_AUTHORITY}(?:/{_URI_TEXT}*)*|/?(?:{_URI_TEXT}+(?:/{_URI_TEXT}*)*)?)"
_URI = rf"[A-Za-z][A-Za-z0-9+.-]*:{_URI_PATH}(?:\?(?:{_URI_TEXT}|[/?])*)?(?:#(?:{_URI_TEXT}|[/?])*)?"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DATE_SPAN}(?:{_TIME_SPAN})?|{_TIME_SPAN}|[0-9]+W)",
    "email": _EMAIL,
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uuid": _uuid(),
    # Those that pydantic adds, with no pattern beside them:
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(("ipv4interface", "ipv4network"), _IPV4_PREFIX),
    **dict.fromkeys(("ipv6interface", "ipv6network"), _IPV6_PREFIX),
    **dict.fromkeys(("ipvanyinterface", "ipvanynetwork"), f"{_IPV4_PREFIX}|{_IPV6_PREFIX}"),
    "base64": "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
    "base64url": "(?:[A-Za-z0-9_-]{4})*(?:[A-Za-z0-9_-]{2}==|[A-Za-z0-9_-]{3}=)?",
}
STANDARD_FORMATS = frozenset(
    ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
)
"""A schema's `pattern` holds beside one of these. It takes the place of any other, which is one library's own."""
