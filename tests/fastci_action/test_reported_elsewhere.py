"""Faults reported against other selectors, and their kin. More are in selection/reported.txt."""

import pytest

pytestmark = pytest.mark.usefixtures("quick_pytest")
CLOSE = {"lib.py": "def close(): return True\n"}


# https://github.com/jestjs/jest/issues/9458
def test_a_wide_fixtures_teardown_selects_its_users_and_not_the_last_test(checkout):
    tests = """\
        import lib, pytest
        @pytest.fixture(scope="session")
        def server():
            yield
            assert lib.close()
        def test_user(server): pass
        def test_last(): pass
        """
    checkout.record({**CLOSE, "test_m.py": tests}, "--no-reduce")
    checkout.edit("lib.py", "True", "False")
    assert checkout.plan().decided("run") == {"test_user"}


# https://github.com/jestjs/jest/issues/11774
def test_code_that_only_a_plugins_last_hook_runs_can_fail_the_run(checkout):
    files = {
        "conftest.py": "pytest_plugins = ['checks']\n",
        "checks.py": "import lib\ndef pytest_unconfigure(): assert lib.close()\n",
        "test_m.py": "def test_one(): pass\n",
    }
    checkout.record({**CLOSE, **files}, "--no-reduce")
    checkout.edit("lib.py", "True", "False")
    assert checkout.run().status == 1


# https://github.com/vitest-dev/vitest/issues/1113
def test_the_first_test_of_its_kind_is_found(checkout):
    files = {
        "pytest.ini": "[pytest]\naddopts = --doctest-modules --doctest-glob=*.case\n",
        "lib.py": '"""Helpers."""\n',
        "test_m.py": "def test_one(): pass\n",
    }
    checkout.record(files, "--no-reduce")
    checkout.write({"sum.case": ">>> 1 + 1\n3\n"})
    assert checkout.plan().decided("run") == {"sum.case"}
    (checkout.root / "sum.case").unlink()
    checkout.edit("lib.py", "Helpers.", "\n>>> 1 + 1\n3\n")
    assert checkout.plan().decided("run") == {"lib"}


# https://github.com/tarpas/pytest-testmon/pull/125
def test_options_that_remember_a_failure_hide_no_test(checkout):
    files = {
        "pytest.ini": "[pytest]\naddopts = --last-failed --stepwise\n",
        "test_m.py": "import lib\ndef test_close(): assert lib.close()\ndef test_bad(): assert 0\n",
    }
    checkout.record({**CLOSE, **files}, "--no-reduce", status=1)
    checkout.write({"lib.py": "IS_OPEN = False\ndef close(): return IS_OPEN\n"})
    assert checkout.plan().decided("run") == {"test_close", "test_bad"}


# https://github.com/tarpas/pytest-testmon/issues/207
def test_a_test_is_not_skipped_for_a_prerequisite_that_was_not_selected(checkout):
    stand_in = """\
        import pytest
        _ignore_unknown, ran = False, set()
        def pytest_runtest_setup(item):
            if item.name == "test_second" and "test_first" not in ran and not _ignore_unknown:
                pytest.skip()
            ran.add(item.name)
        """
    files = {
        "pytest.ini": "[pytest]\naddopts = -p pytest_dependency\n",
        "pytest_dependency.py": stand_in,
        "test_m.py": "import lib\ndef test_first(): pass\ndef test_second(): assert lib.close()\n",
    }
    checkout.record({**CLOSE, **files}, "--no-reduce")
    checkout.edit("lib.py", "True", "1")
    ended = checkout.run()
    assert ended.decided("run") == {"test_second"}
    assert ended.tests["test_second"]["outcome"] == "passed"


# https://github.com/tach-org/tach/issues/920
def test_a_change_that_collects_and_selects_nothing_passes(checkout):
    checkout.record({**CLOSE, "test_m.py": "import lib\ndef test_one(): pass\n"}, "--no-reduce")
    checkout.write({"lib.py": "SIZE = 1\n"})
    ended = checkout.run()
    assert (ended.status, ended.decided("run")) == (0, set()), ended.output
