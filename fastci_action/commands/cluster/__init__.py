"""`fastci cluster`: sizes a fabric, and simulates routing and training on it."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fastci_action.commands.cluster import _network, routes, size, train
from fastci_action.errors import UserError
from fastci_action.report.files import write_json

# 1: the first format.
_FORMAT = 1
_QUESTIONS = {"size": size, "routes": routes, "train": train}


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = None
    questions = parser.add_subparsers(dest="question", required=True)
    for name, module in _QUESTIONS.items():
        question = questions.add_parser(name, help=module.__doc__, description=module.__doc__)
        question.add_argument("--json", type=Path, metavar="FILE", help="write the result as JSON")
        module.add_arguments(question)
        _network.add_arguments(question)


def main(arguments: Namespace) -> int:
    try:
        result = _QUESTIONS[arguments.question].answer(arguments)
    except ValueError as error:  # how the model refuses its input
        raise UserError(str(error)) from error
    if arguments.json:
        write_json(arguments.json, {"format": _FORMAT, **result})
    return 0
