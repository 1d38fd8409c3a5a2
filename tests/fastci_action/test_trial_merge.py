import random

from fastci_action.publish.trial_merge import at_head
from fastci_action.report.model import Entry, Report


def test_each_line_of_the_merge_is_found_at_the_head(checkout):
    """Every line is unique, so its text says where it belongs."""
    chance, common = (
        random.Random(0),
        {f"f{n}.py": [f"{n} {m}" for m in range(30)] for n in range(20)},
    )

    def texts(files):
        return {name: "".join(f"{line}\n" for line in lines) for name, lines in files.items()}

    def edited(line):
        return chance.choices(
            [[line], [], [f"{line} a", f"{line} b"], [line, f"{line} c"]], [20, 1, 1, 1]
        )[0]

    checkout.commit(texts(common))
    checkout.git("switch", "--create", "topic")
    head = checkout.commit({"other.txt": ""})
    checkout.git("switch", "main")
    merged = {name: [new for old in lines for new in edited(old)] for name, lines in common.items()}
    merged |= {"renamed.py": merged.pop("f0.py"), "added.py": ["only on the base"]}
    checkout.git("rm", "f0.py")
    checkout.commit(texts(merged))
    checkout.git("merge", "--no-edit", "topic")

    places = {line: f"{name}:{n}" for name in common for n, line in enumerate(common[name], 1)}
    expected = {
        f"{name}:{number}": places.get(line, name.replace("renamed", "f0"))
        for name, lines in merged.items()
        for number, line in enumerate(lines, 1)
    }
    tests = tuple(
        Entry(id=each, decision="run", reason=f"f ({each})", location=each) for each in expected
    )
    report = Report(verdict="failed", base="", head=checkout.git("rev-parse", "HEAD"), tests=tests)
    moved = at_head(report, head)
    assert (moved.head, {each.id: each.location for each in moved.tests}) == (head, expected)
    assert all(each.reason == f"f ({each.location})" for each in moved.tests)
    assert at_head(moved, head) == moved
    assert at_head(report, "1" * 40) == report
