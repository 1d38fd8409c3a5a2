"""A script that answers FastCI's questions about source, one JSON value a line.

It runs in the project's interpreter, because syntax differs between versions of Python. Its
arguments are the folders of the packages that FastCI lends it.
"""

import gc
import json
import os
import sys
import warnings
from base64 import b64decode
from importlib.machinery import ModuleSpec, PathFinder

_LENT = {os.path.basename(folder): os.path.dirname(folder) for folder in sys.argv[1:]}


class _Lender:
    @staticmethod
    def find_spec(name: str, _path: object = None, _target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [_LENT[name]]) if name in _LENT else None


def serve() -> None:
    from coverage import CoverageException

    from _fastci.analysis.outline import outline
    from _fastci.analysis.statements import gaps, measure

    def answer(question: str, *details: object) -> object:
        if question == "outline":
            try:
                return outline(b64decode(str(details[0])))
            except (SyntaxError, ValueError, RecursionError) as error:
                return {"error": str(error)}
        try:
            ask = {"measure": measure, "gaps": gaps}[question]
            os.chdir(str(details[0]))  # where coverage.py looks for its settings
            return ask(*details[1:])  # type: ignore[operator]
        except CoverageException as error:
            return str(error)

    for line in sys.stdin.buffer:
        print(json.dumps(answer(*json.loads(line))), flush=True)


def main() -> None:
    warnings.simplefilter("ignore")
    gc.set_threshold(100_000)  # syntax trees are many objects, and have no cycles
    sys.meta_path.insert(0, _Lender)
    sys.setrecursionlimit(10_000)  # a long `elif` chain is a deep tree
    serve()


if __name__ == "__main__":
    main()
