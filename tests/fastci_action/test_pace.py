import pytest

from fastci_action.record import pace


def test_the_first_tests_imports_do_not_hide_what_tracing_adds():
    assert pace.typical_ratio([(0.3, 5.0), *[(0.3, 0.1)] * 4, (0, 0.1)]) == pytest.approx(1 / 3)
    assert pace.typical_ratio([(0.1, 0.01), (0.1, 0.01), (2, 2.2)]) == 1


def test_the_full_suite_is_estimated_without_tracing(checkout, monkeypatch):
    tests = """\
        import pytest, sys, time
        @pytest.mark.parametrize("n", range(4))
        def test_slower_when_traced(n):
            is_monitored = hasattr(sys, "monitoring") and sys.monitoring.get_tool(4)
            time.sleep(0.3 if sys.gettrace() or is_monitored else 0)
        """
    monkeypatch.setattr(pace, "_SAMPLE_SHARE", 2)
    checkout.record({"test_a.py": tests}, "--no-reduce")
    report = checkout.plan().report
    assert (
        report["full_suite_seconds"] - report["startup_seconds"]
        < report["full_suite"]["seconds"] - 0.01
    )
