"""The credentials that a URL may hold: a user and a password before its host, or a signed query.

They are taken out of a URL as soon as it is read, and kept here. So whatever logs, stores or sends
a path has only its public part.
"""

import os
import re
from typing import NamedTuple
from urllib.parse import unquote

# The scheme has a longest length, or a long word would take quadratic time.
_URL = re.compile(
    r"""
    (?P<scheme> (?P<web> https? :// ) | [a-z][a-z0-9+.-]{1,30} :// )
    (?P<login>
        (?:
            (?: (?<=s3://) | (?<=s3a://) ) [^\s/:]* : [^\s@]* @  # AWS's secret keys have slashes
          | [^\s/:\[]* : (?! \d+[/?] | : ) [^\s@]* @             # not a port, nor a chain's "::"
          | (?(web) [^\s/?@]* @ | (?!) )                         # a token alone
        )
        (?: [^\s/?@]* @ )*                                       # a password may have an "@"
    )?
    (?P<place> \S*? )
    (?: \? (?P<query> (?(web) \S+ | [^\s/?=]* = \S* ) ) )?       # a store's "?" may be a glob's
    (?= \s | $ | (?: :: | , ) [a-z][a-z0-9+.-]{1,30} :// )       # the next URL may follow at once
    """,
    re.VERBOSE | re.IGNORECASE,
)


class Login(NamedTuple):
    """The user and the password of a URL. For S3 they are the access key and its secret."""

    user: str
    password: str


# By the public URL that each came with. They are globals because a path is often plain text, to
# which a suffix is added before it is opened.
_LOGINS: dict[str, Login] = {}
_QUERIES: dict[str, str] = {}


class UnusableQuery(ValueError):
    """A URL's query cannot be honoured. The message says why, and does not quote it."""


def hide_credentials(text: str) -> str:
    """A text with the credentials removed from each URL in it."""
    return _URL.sub(_public_part, text)


def take_credentials(text: str) -> str:
    """Do as `hide_credentials`, and keep the credentials for when those URLs are opened."""
    for url in _URL.finditer(text):
        public = url["scheme"].lower() + url["place"].rstrip("/")
        if url["login"]:
            user, _, password = url["login"].removesuffix("@").partition(":")
            _LOGINS[public] = Login(unquote(user), unquote(password))
        if url["query"] and not url["web"]:
            raise UnusableQuery(
                f"{public} is given with a query after a '?', which only a web server takes; "
                "remove it, and give the store's settings in variables such as AWS_ENDPOINT_URL"
            )
        if url["query"] and _QUERIES.setdefault(public, url["query"]) != url["query"]:
            raise UnusableQuery(
                f"{public} is given with two different queries after its '?', which is not kept "
                "since it may be a secret; give URLs whose paths differ, or download the files"
            )
    return hide_credentials(text)


def login_for(url: str) -> Login | None:
    """The login that came with the most similar URL of the same bucket or host, if any did."""
    alike = [given for given in _LOGINS if _host_of(given) == _host_of(url)]
    if not alike:
        return None
    shared = {given: os.path.commonprefix([given, url]) for given in alike}  # noqa: RUF071
    return _LOGINS[max(alike, key=lambda given: len(shared[given]))]


def query_for(url: str) -> str | None:
    """The query that came with this URL, or with its folder or its prefix."""
    alike = [given for given in _QUERIES if _host_of(given) == _host_of(url)]
    prefixes = [given for given in alike if url.startswith(given)]
    if not prefixes:
        return None
    return _QUERIES[max(prefixes, key=len)]


def _public_part(url: re.Match[str]) -> str:
    return url["scheme"] + url["place"]


def _host_of(url: str) -> list[str]:
    return url.split("/")[:3]
