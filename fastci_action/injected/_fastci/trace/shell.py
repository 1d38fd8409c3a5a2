"""Reads a command line, and the shell scripts that it names, for what tracing cannot show."""

from __future__ import annotations

import os

from _fastci.runtime.real_os import content

SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "make", "source", "."}
_LONGEST_SCRIPT = 1 << 16
# Each runs the rest of its command.
_PREFIXES = {
    *("!", "{", "command", "do", "elif", "else", "env", "exec", "if", "nice", "nohup", "then"),
    *("time", "timeout", "until", "while"),
}


def commands_in(words: list[str], folder: str, seen: set[str]) -> list[list[str]]:
    """Roughly: a command too many only makes a test run more often."""
    name = os.path.basename(words[0]) if words else ""
    inline = next((n for n, w in enumerate(words[:-1]) if w[:1] == "-" and w[-1] == "c"), 0)
    if name in SHELLS and inline:
        return _parse(words[inline + 1], folder, seen)
    commands = [words]
    scripts = words[1:] if name in SHELLS else [w for w in words if w.endswith(".sh")] + words[:1]
    for script in [*scripts, *["Makefile"] * (name == "make")]:
        path = os.path.join(folder, script)
        text = b"" if path in seen else content(path, _LONGEST_SCRIPT) or b""
        seen.add(path)
        first = text.partition(b"\n")[0]
        if first.startswith(b"#!") and b"python" in first:
            commands.append(os.fsdecode(first[2:]).split())
        elif text and b"\0" not in text and (name in SHELLS or first.startswith(b"#!")):
            commands += _parse(os.fsdecode(text), folder, seen)
            commands[0] = words if name in SHELLS else ["sh", *words]
    return commands


def program_of(words: list[str]) -> str:
    runs = (w for w in words if "=" not in w and w not in _PREFIXES and w[:1] not in "-0123456789")
    return next(runs, "").lstrip("@")


def hides_python(words: list[str]) -> bool:
    """Whether the command keeps `sitecustomize` from a Python that it starts."""
    program = previous = ""
    for word in words:
        name, is_set, value = word.partition("=")
        if name == "PYTHONPATH" and (name not in value if is_set else previous in ("unset", "-u")):
            return True
        previous = word
        if not word.startswith("-") or word.startswith(("-m", "-c")):
            program = os.path.basename(word).lower()
            continue
        clears_environment = program == "env" and word in ("-", "-i", "--ignore-environment")
        may_be_python = program.startswith(("python", "$")) and (program[0] != "$" or len(word) < 5)
        isolates = may_be_python and word[1:2] not in "-WX" and set(word) & set("IES")
        if clears_environment or isolates:
            return True
    return False


def _parse(text: str, folder: str, seen: set[str]) -> list[list[str]]:
    """By hand, since `shlex` would bring `re` into every process."""
    lines = (line for line in text.replace("\\\n", " ").splitlines() if line.strip()[:1] != "#")
    commands, quote = [[""]], ""
    for character in "\n".join(lines).replace(">&", ">"):
        if character == quote or (not quote and character in "'\""):
            quote = "" if quote else character
        elif not quote and character in ";&|`()\n":
            commands.append([""])
        elif not quote and character.isspace():
            commands[-1].append("")
        else:
            commands[-1][-1] += character
    found = (list(filter(None, words)) for words in commands)
    return [each for words in found if words for each in commands_in(words, folder, seen)]
