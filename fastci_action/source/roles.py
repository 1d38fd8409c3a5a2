"""What a file is for, as far as its path tells."""

import re

_TEST_CODE = re.compile(r"(.*/)?(tests?/.*|conftest\.py|test_[^/]*|[^/]*_tests?\.py|tests\.py)")
_FOR_PEOPLE = re.compile(
    r"(.*/)?(docs?|\.github)/.*|.*\.(md|mdx|rst|png|jpe?g|gif|svg|ico|pdf)"
    r"|(.*/)?(LICEN[CS]E|NOTICE|CODEOWNERS|\.git\w+)[^/]*"
)


def is_test_code(path: str) -> bool:
    return bool(_TEST_CODE.fullmatch(path))


def is_documentation(path: str) -> bool:
    """A picture among the tests is more likely their input."""
    return bool(_FOR_PEOPLE.fullmatch(path)) and (path.endswith(".md") or not is_test_code(path))
