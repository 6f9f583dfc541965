"""Makes text safe to show: without the secrets of URLs, and without characters that steer a terminal."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

# People paste passwords unescaped, so one runs to the last "@". In "s3://bucket/a@b" there is none.
_NO_CHAIN = r"(?!:\w+(?:://|::))"  # as in "zip://a.zarr::https://..."
_CREDENTIALS = re.compile(rf"(?<=://)(?:[^/:]*:{_NO_CHAIN}(?P<password>.*)|(?P<token>[^/:]*))@", re.DOTALL)
_QUERY = re.compile(r"\?(?:[^@]*=.*|[^@]*$)", re.DOTALL)
_URL_IN_TEXT = re.compile(r"\w://[^\s'\"]+")
_WORD = re.compile(r"[^\W_]+")


def printable(text: str) -> str:
    """`text` with each control character, the line break too, written as its escape."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def public_url(url: str) -> str:
    """One URL without its user, password and query. A path stays as it is."""
    if "://" not in url:
        return url
    credentials, query = _CREDENTIALS.search(url), _QUERY.search(url)
    url = url[: query.start()] if query else url
    return url[: credentials.start()] + url[credentials.end() :] if credentials else url


def without_secrets(text: str, urls: Iterable[str] = ()) -> str:
    """`text` without the credentials and queries of the URLs in it, and without any word of the passwords of `urls`.

    A library that cannot parse a URL quotes pieces of its password, as a host or a port, escaped or in lower case.
    """
    words = set()
    for url in urls:
        if credentials := _CREDENTIALS.search(url):
            text = text.replace(credentials[0], "")
            secret = credentials["password"] or credentials["token"] or ""
            words |= {word.lower() for word in _WORD.findall(f"{secret} {unquote(secret)}")}
    text = _URL_IN_TEXT.sub(lambda found: public_url(found[0]), text)
    if not words:
        return text
    text = re.sub(r"\\(x[0-9a-f]{2}|[nrt])", " ", unquote(text))  # an escape would join two words
    return _WORD.sub(lambda found: "***" if found[0].lower() in words else found[0], text)
