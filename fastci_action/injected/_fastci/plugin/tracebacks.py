"""Spares pytest its slow form of a traceback once a cause has been shown a few times."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator
from contextlib import nullcontext
from typing import Any

import pytest

from _fastci.trace import tracing

_MOST_OF_A_CAUSE, _MOST_CAUSES = 3, 30
_getrepr = pytest.ExceptionInfo.getrepr


def _plainly(error: pytest.ExceptionInfo[BaseException], *_: object, **__: object) -> object:
    return _getrepr(error, style="native")


class Tracebacks:
    def __init__(self) -> None:
        self._seen: Counter[object] = Counter()
        self._broken_files = 0

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, None]:
        """For an import that fails, pytest asks for its short form whatever the options say."""
        with pytest.MonkeyPatch.context() as patch:
            if self._broken_files >= _MOST_OF_A_CAUSE:
                patch.setattr(pytest.ExceptionInfo, "getrepr", _plainly)
            outcome = yield
        self._broken_files += not outcome.excinfo and outcome.get_result().failed

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[object]
    ) -> Generator[None]:
        option, style = item.config.option, item.config.option.tbstyle
        is_failure = call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception)
        if call.excinfo and is_failure and style in ("auto", "long", "short"):
            last = call.excinfo.tb
            while last.tb_next:
                last = last.tb_next
            cause = call.excinfo.type, last.tb_frame.f_code, last.tb_lineno
            self._seen[cause] += 1
            if self._seen[cause] > _MOST_OF_A_CAUSE or len(self._seen) > _MOST_CAUSES:
                option.tbstyle = "native"
        with tracing.paused() if is_failure else nullcontext():
            yield
        option.tbstyle = style
