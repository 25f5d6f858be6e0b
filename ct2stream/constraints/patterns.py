"""Translating a schema's patterns from JavaScript's syntax to llguidance's and Python's."""

import re
from collections.abc import Collection
from typing import NamedTuple

ANY_CHARACTER = r"[\s\S]"
# This allows the spacing that models write by themselves, but not endless whitespace.
SPACE = r"(?:\n{0,2}\x20{0,12})"

# These regexes never backtrack, because the patterns that they read are untrusted.
_ESCAPE = (
    r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\[pPux]\{[\w=]{1,40}\}|\\k<\w{1,40}>|\\c[A-Za-z]|\\."
)
_POSIX = r"\[:\^?[a-z]{4,6}:\]"
_TOKEN = re.compile(
    rf"{_ESCAPE}|\[(?:\\.|{_POSIX}|[^\]])*+\]?|\(\?(?:<?[=!]|<\w{{1,40}}>)|\{{\d++(?:,\d*+)?\}}|.",
    re.DOTALL,
)
_MEMBER = re.compile(rf"{_ESCAPE}|{_POSIX}|.", re.DOTALL)
_ASCII = {r"\d": "0-9", r"\w": "0-9A-Za-z_"}
_CLASSES = {rf"\{letter}" for letter in "dDwWsSpP"}
_LOOKS = ("(?=", "(?!", "(?<=", "(?<!")


class Regular(NamedTuple):
    """Patterns without look-around. A text that matches the original matches all of them."""

    patterns: list[str]
    exact: bool  # whether the reverse is also true


def _literal(character: str) -> str:
    code = ord(character)
    if character.isascii() and character.isalnum():
        return character
    return f"\\x{code:02x}" if code < 128 else f"\\U{code:08x}"


def _escape(token: str) -> str:
    """Respell an escape sequence so that both Rust and Python read it as JavaScript does."""
    letter, rest = token[1], token[2:]
    if letter in "ux" and re.fullmatch(r"\{[0-9a-fA-F]{1,5}\}", rest):
        return _literal(chr(int(rest[1:-1], 16)))
    if letter == "u" and re.fullmatch(r"[0-9a-fA-F]{4}\\u[0-9a-fA-F]{4}", rest):
        return _literal(bytes.fromhex(rest.replace(r"\u", "")).decode("utf-16-be"))
    if letter == "c" and rest:
        return _literal(chr(ord(rest) % 32))
    if letter == "k" and rest:
        return f"(?P={rest[1:-1]})"
    if letter == "0":
        return _literal("\0")
    return token if letter.isascii() and letter.isalnum() else _literal(letter)


def _class(token: str) -> str:
    if token in ("[^]", "[]"):
        return ANY_CHARACTER if token == "[^]" else r"[^\s\S]"
    if not token.endswith("]"):
        return token
    opener = "[^" if token.startswith("[^") else "["
    members, spelled = _MEMBER.findall(token[len(opener) : -1]), []
    ranged = -2  # where the last range's hyphen was
    for index, member in enumerate(members):
        if member == "-":
            inside = 0 < index < len(members) - 1 and index > ranged + 2
            if inside and not {members[index - 1][:2], members[index + 1][:2]} & _CLASSES:
                ranged = index
            else:
                member = _literal(member)
        elif member in ("[", "&", "~", "|", r"\b"):
            member = _literal("\b" if member == r"\b" else member)
        elif len(member) > 1 and member[0] == "\\":
            member = _ASCII.get(member) or _escape(member)
        spelled.append(member)
    return f"{opener}{''.join(spelled)}]"


def _tokens(pattern: str) -> list[str]:
    tokens = []
    for token in _TOKEN.findall(pattern):
        if members := _ASCII.get(token.lower()):
            token = f"[{'^' * token.isupper()}{members}]"
        elif len(token) > 1 and token[0] in "\\[":
            token = _escape(token) if token[0] == "\\" else _class(token)
        elif token in ("{", "}"):
            token = _literal(token)
        elif token.startswith("(?<") and token not in _LOOKS:
            token = f"(?P{token[2:]}"
        tokens.append(token)
    return tokens


def for_python(pattern: str) -> str:
    spelled = {"$": r"\Z", r"\z": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?a:\B)"}
    return "".join(spelled.get(token, token) for token in _tokens(pattern))


def regular(pattern: str) -> Regular:
    """Translate a pattern for llguidance, which has no look-around or backreferences.

    A look-ahead right after `^` becomes a pattern of its own. Other look-around is dropped, and a
    backreference matches anything.
    """
    kept: list[str] = []
    ahead: list[str] = []
    look: list[str] = []  # the look-around that is being read
    depth, outside, exact, forks = 0, 0, True, False
    for token in _tokens(pattern):
        if token in _LOOKS and not look:
            outside = depth
        if not token.startswith("(?P="):
            depth += token.startswith("(") - (token == ")")
        if look or token in _LOOKS:
            look.append(token)
            if depth == outside:
                if kept == ["^"] and look[0] == "(?=" and all(map(_is_regular, look[1:])):
                    ahead.append(f"^(?:{''.join(look[1:])}")
                else:
                    exact = False
                look = []
        elif _is_regular(token):
            kept.append(token)
            forks |= token == "|" and not depth
        else:
            exact = False
            kept.append("" if token in (r"\b", r"\B") else f"(?:{ANY_CHARACTER}*)")
    if forks and ahead:  # the look-aheads apply only to the first alternative
        return Regular(["".join(kept)], False)
    return Regular(["".join(kept), *ahead], exact and not look)


def whole_match(pattern: str) -> str | None:
    """Turn a pattern that may match anywhere in a text into a Lark regex for the whole text.

    Returns None if an anchor is anywhere but at the start or end of a top-level alternative.
    """
    branches: list[list[str]] = [[]]
    depth = 0
    for token in _tokens(pattern):
        depth += token.startswith("(") - (token == ")")
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    anything = f"{ANY_CHARACTER}*"
    for branch in branches:
        branch[:] = branch[1:] if branch[:1] == ["^"] else [anything, *branch]
        branch[:] = branch[:-1] if branch[-1:] == ["$"] else [*branch, anything]
        if {"^", "$", r"\A", r"\z"}.intersection(branch):
            return None
    whole = "|".join(map("".join, branches))
    return re.sub(r"[/\n\r]", lambda found: _literal(found[0]), f"(?:{whole})")


def escape(text: str) -> str:
    """A Lark regex that matches only this text."""
    return re.sub(r"[^\w]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)


def _is_regular(token: str) -> bool:
    return token not in _LOOKS and not re.match(r"\\[bB1-9]|\(\?P=", token)


def none_of(texts: Collection[str]) -> str:
    """A pattern for every text except these, with an alternative for each of their prefixes."""
    following: dict[str, dict[str, None]] = {"": {}}
    for text in texts:
        for index, character in enumerate(text):
            following[text[:index]][character] = None
            following.setdefault(text[: index + 1], {})
    branches, excluded = [], set(texts)
    for start, characters in following.items():
        other = f"[^{''.join(map(_literal, characters))}]" if characters else ANY_CHARACTER
        stop = "" if start in excluded else "?"
        branches.append(f"{''.join(map(_literal, start))}(?:{other}{ANY_CHARACTER}*){stop}")
    return f"^(?:{'|'.join(branches)})$"
