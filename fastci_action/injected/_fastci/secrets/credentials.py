"""Tells secrets from ordinary text: by a variable's name, by their shape, or by their place."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from urllib.parse import unquote

Span = tuple[int, int]

_PASSWORD = r"PASS(WORD|WD|PHRASE|CODE)|SECRET|CREDENTIAL|(API|ACCESS|PRIVATE|SSH)_?KEY"
_SECRET_NAME = re.compile(
    rf"{_PASSWORD}|TOKEN(?![A-Z])|WEBHOOK|(?<![A-Z])PIN$|(ACCESS|SECURITY)_CODE"
    r"|(?<![A-Z])(KEY|PASS|PW|PWD|PAT|AUTH|AUTHORIZATION|BEARER|CREDS?|COOKIE|JWT|DSN)(?![A-Z])"
)
# Settings about a secret, keys that open nothing, and a tokenizer's tokens.
_HARMLESS_NAME = re.compile(
    r"_(FILE|PATH|DIR|SOCK|NAME|USER|USERNAME|TYPE|MODE|METHOD|BACKEND|PROVIDER)$|^(OLD)?PWD$"
    r"|(CACHE|PUBLIC|SORT|METRIC)_KEY|(?<![A-Z])(BOS|EOS|PAD|UNK|SEP|CLS|MASK)_TOKEN"
)
_SETTING = re.compile(r"(true|false|yes|no|on|off|none|null|auto|-?[\d.]{0,7}|<.*>|\*+)", re.I)
_COMMIT_NAME = re.compile(r"SHA|COMMIT|REV")

_PREFIXED = re.compile(
    r"(?<!(?<!\\)[a-z])(?:"  # not within a word, but after an escaped line break
    r"(?:hf_|api_org_|gh[pousr]_|npm_|gsk_|r8_|xai-|[sr]k_(?:live|test)_|AKIA|ASIA)"
    r"(?P<body>[A-Za-z0-9]+(?:\.\.\.[A-Za-z0-9]+)?)"
    r"|(?:github_pat_|gl(?:pat|rt|dt)-|xox[abeprs]-|xapp-|AIza|ya29\.|pypi-Ag|dckr_pat_|nvapi-"
    r"|wandb_v1_|sk-)(?P<dashed>[\w-]+(?:\.\.\.[\w-]+)?))",
    re.ASCII,
)
# Where only a secret can stand.
_PLACES = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"""://[^\s/:@'"]{0,200}:([^\s/'"]{1,500})@""",  # a URL's password
        r"""://([^\s/:@'"]{16,500})(?::x-oauth-basic|:)?@""",  # or a token in place of its user
        r"%3A%2F%2F[\w.-]{0,200}%3A([\w.~%-]{1,500}?)%40",
        r"[?&](?i:sig|signature|x-(?:amz|goog)-signature)=([\w%+/=-]{16,})",
        r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]{20,})",
        r"(eyJ[\w-]{8,2000}\.eyJ[\w-]{8,}\.[\w-]*)",  # a JSON web token
        r"""(?:Bearer|(?i:authorization)['"]?[:=,] ?b?['"]?[A-Za-z]{4,6}) """
        r"((?=[\w.~+/-]{0,99}?(?:\d|[a-z][A-Z]))[\w.~+/-]{8,}=*)",
    )
]
_ASSIGNED = re.compile(
    r"""(?<![\w-])(?P<name>(?P<option>--)?[\w-]{2,60})(?:\\?['"]\]?)?"""
    r"""(?: ?[:=] ?b?(?P<quote>\\?['"])(?P<quoted>[^\n]{1,500}?)(?P=quote)"""
    r"""|(?:=|: |(?(option) (?!-)|(?!)))(?=(?P<bare>[\w.~+/%=-]{1,500})(?![\w(\[])))""",
    re.ASCII,
)
_BASE64 = re.compile(r"[A-Za-z0-9+/]{20,}={0,2}")
_END_OF_KEY = re.compile(r"(?:\\n|\s)([A-Za-z0-9+/=]{2,19})(?:\\n|\nE? *)-----END")


def in_environment(environment: Mapping[str, str]) -> Iterator[str]:
    for name, value in environment.items():
        value = value.strip()
        yield from (unquote(value[start:end]) for start, end in in_text(value))
        if not is_named_as_secret(name):
            if re.fullmatch(r"[\w+/=-]{20,}", value) and _is_random(value):
                yield value
        elif address := re.fullmatch(r"\w+://[^/\s]*(\S*)", value):  # its host is no secret
            yield from filter(is_opaque, re.findall(r"[\w-]{16,}", address[1]))
        elif not is_setting(name, value):
            yield value


def in_text(text: str) -> Iterator[Span]:
    """Those that need be in no variable."""
    yield from _tokens(text)
    for place in _PLACES:
        for found in place.finditer(text):
            if not re.fullmatch(r"\$?\{.*\}|\$[A-Z_]+|%s|<.*>|\*+", found[1]):  # a template
                yield found.span(1)
    has_key = "PRIVATE KEY" in text
    for found in _BASE64.finditer(text):
        if (has_key and _is_random(found[0])) or any(map(_holds_token, _decodings(found[0]))):
            yield found.span()
    if has_key:
        yield from (found.span(1) for found in _END_OF_KEY.finditer(text))
    if "=" in text or ": " in text or '":' in text or "--" in text:
        for found in _ASSIGNED.finditer(text):
            if _is_assigned_a_secret(found):
                yield found.span("quoted" if found["quoted"] else "bare")


def is_named_as_secret(name: str, in_code: bool = False) -> bool:
    """Of a variable or an option. In code, a `token` is mostly a word and a `key` a dict's."""
    name = name.upper().replace("-", "_")
    is_secret = re.search(_PASSWORD, name) if in_code else _SECRET_NAME.search(name)
    return bool(is_secret) and not _HARMLESS_NAME.search(name)


def is_setting(name: str, value: str) -> bool:
    """A switch, a count, a path or a commit."""
    is_path = value.startswith(("/", "~/", "./", "../")) and not _is_random(value)
    is_commit = _COMMIT_NAME.search(name) and re.fullmatch("[0-9a-f]+", value)
    return bool(is_path or is_commit or _SETTING.fullmatch(value))


def is_opaque(text: str) -> bool:
    """Unlike words, it will not turn up by chance."""
    return bool(re.search(r"\d|[a-z][A-Z]", text))


def _is_random(text: str) -> bool:
    """Case and digits change at over half of base64's characters, and far less often in a name."""
    kinds = [each.isupper() + 2 * each.isdigit() for each in text if each.isalnum()]
    changes = sum(before != after for before, after in pairwise(kinds))
    return {0, 1} <= set(kinds) and changes > 0.42 * len(text)


def _is_assigned_a_secret(found: re.Match[str]) -> bool:
    name, value = found["name"], found["quoted"] or found["bare"]
    if not is_named_as_secret(name) or is_setting(name, value) or re.search("[{$]|://", value):
        return False
    is_password, is_option = is_named_as_secret(name, in_code=True), found["option"]
    if is_password and (found["quoted"] or (is_option and "=" in found[0])):
        return True
    if is_password or is_option or name.isupper():
        return len(value) >= 8 and is_opaque(value) and not re.match(r"[a-z_]+\.[a-z_]", value)
    is_hex = name.lower() != "key" and re.fullmatch("[0-9a-f]{32,}", value)
    return bool(is_hex) or (len(value) >= 16 and _is_random(value))


def _tokens(text: str) -> Iterator[Span]:
    for found in _PREFIXED.finditer(text):
        body = found["body"] or found["dashed"]
        if found[0].startswith(("AKIA", "ASIA")):
            is_token = len(body) >= 16 and body.isupper()
        elif "..." in body:  # as pytest shortens it
            is_token = is_opaque(body) and body != body.lower()
        else:
            has_long_run = re.search("[A-Za-z0-9]{24}", body)
            is_mixed = body != body.lower() and (re.search(r"\d", body) or _is_random(body))
            is_token = bool(has_long_run or (len(body) >= 20 and is_mixed))
        if is_token:
            yield found.span()


def _holds_token(text: str) -> bool:
    return any(_tokens(text))


def _decodings(encoded: str) -> Iterator[str]:
    """From each offset, since other letters may stand before it."""
    for offset in range(4):
        digits = encoded[offset:].rstrip("=")
        yield base64.b64decode(digits + "A" * (-len(digits) % 4)).decode("latin-1")
