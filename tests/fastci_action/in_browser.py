"""The HTML report in Chromium, which must be on PATH: `pytest tests/fastci_action/in_browser.py`"""

import html
import json
import os
import re
import subprocess

from c4 import Cohort, Diagnosis
from fastci_action.report.model import Entry, Report, Step
from fastci_action.report.page import render_page

# The report allows no script, so a page around it takes the measurements.
FRAME = """<iframe width="1000" srcdoc="%s" onload="
    const page = this.contentDocument, lane = page.querySelector('.lane div').getBoundingClientRect();
    const share = pixels => Math.round(100 * pixels / lane.width);
    const bars = [...page.querySelectorAll('body > .lane i')].map(bar => bar.getBoundingClientRect());
    document.title = JSON.stringify({
        bars: bars.map(bar => [share(bar.left - lane.left), share(bar.width)]),
        heading: page.querySelector('h3 code').innerText,
        overflows: page.documentElement.scrollWidth > 1000,
        loaded: this.contentWindow.performance.getEntriesByType('resource').length,
    })"></iframe>"""


def test_a_hang_is_laid_out_and_its_name_stays_text(tmp_path):
    name = "<img src=x>" + "long" * 200
    cohorts = (Cohort((1,), "finished"), Cohort((0,), "waiting", ("a.py:1 in f",), (1,)))
    entry = Entry(
        id=name,
        decision="run",
        reason="r",
        outcome="failed",
        diagnoses=(Diagnosis("hang", (1,), "a.py:1", "Rank 1 left.", cohorts),),
        timeline=(Step("broadcast", (0,), 8, 1e-5), Step("all_reduce", (0, 1), 8, 3e-5)),
    )
    page = render_page(Report(verdict="failed", base="", head="", tests=(entry,)))
    (tmp_path / "frame.html").write_text(FRAME % html.escape(page), encoding="utf-8")
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    dom = subprocess.check_output(
        [
            *("chromium", "--headless", "--no-first-run", *(f"--disable-{each}" for each in quiet)),
            *["--no-sandbox"] * (os.geteuid() == 0),
            *(f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", tmp_path / "frame.html"),
        ],
        text=True,
    )
    assert json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1])) == {
        "bars": [[0, 25], [25, 75], [25, 75]],
        "heading": name,
        "overflows": False,
        "loaded": 0,
    }
