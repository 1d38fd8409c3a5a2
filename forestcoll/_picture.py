"""A picture of a schedule's first trees, as SVG: each with its root on the left."""

from collections import defaultdict
from collections.abc import Container
from html import escape
from itertools import pairwise

from forestcoll._group import decimal
from forestcoll._schedule import REDUCTIONS, Path, Phase, Schedule, Tree
from forestcoll._topology import Link, Node

_MOST_TREES, _MOST_CHILDREN, _LONGEST_NAME = 12, 8, 24
# In pixels.
_ROW, _LETTER, _EDGE, _PAGE = 18, 7.3, 70, 1200
_FONT = 'font-family="monospace" font-size="12"'
_GREY, _RED = "#889", "#c22"


def to_svg(schedule: Schedule) -> str:
    """Draw the first trees of each phase. A hop is red if it crosses the bottleneck."""
    shapes: list[str] = []
    width, y = 0.0, 0.0
    name = min(_LONGEST_NAME, max(len(str(gpu)) for gpu in schedule.gpus))
    for phase in schedule.phases:
        trees = phase.trees[:_MOST_TREES]
        scarce = phase.bottleneck.links if phase.bottleneck else schedule.prices
        shapes.append(
            _text(0, y := y + _ROW, heading := _heading(schedule, phase), 'font-weight="bold"')
        )
        width = max(width, len(heading) * _LETTER)
        x, top = 0.0, y + 2 * _ROW
        for tree in trees:
            drawing = _Drawing(tree, phase.collective in REDUCTIONS, scarce, name * _LETTER)
            if x and x + drawing.width > _PAGE:
                x, top = 0, y + _ROW
            shapes += [f'<g transform="translate({x:g} {top:g})">', *drawing.shapes, "</g>"]
            x, y = x + drawing.width, max(y, top + drawing.rows * _ROW)
            width = max(width, x)
    size = f'width="{width + 20:.0f}" height="{y + 20:.0f}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} {_FONT}>',
            f'<rect {size} fill="white"/><g transform="translate(10 5)">',
            *shapes,
            "</g></svg>\n",
        ]
    )


def _heading(schedule: Schedule, phase: Phase) -> str:
    flow = "towards" if phase.collective in REDUCTIONS else "from"
    rate = f" at {decimal(schedule.algbw)} GB/s" if schedule.algbw else ""
    return (
        f"{schedule.collective}{rate}: {min(_MOST_TREES, len(phase.trees))} of {len(phase.trees)} "
        f"trees, data flowing {flow} the root; red hops use the bottleneck"
    )


class _Drawing:
    def __init__(self, tree: Tree, reduction: bool, scarce: Container[Link], label: float) -> None:
        self._scarce, self._label, self._far = scarce, label, 0 if reduction else -1
        self._paths: dict[Node, list[Path]] = defaultdict(list)
        for path in tree.paths:
            self._paths[path[~self._far]].append(path)
        caption = f"{tree.share} of {_name(tree.root)}"
        self.shapes, self.rows = [_text(0, 0, caption, f'fill="{_GREY}"')], 1
        self.width = (len(caption) + 4) * _LETTER
        # Each GPU is level with its first child. A stack, since a ring is as deep as it is long.
        stack: list[tuple[Node, float, Path, int]] = [(tree.root, 0, (), 1)]
        while stack:
            gpu, x, path, parent_row = stack.pop()
            self.shapes.append(_text(x, self.rows * _ROW, _name(gpu)))
            self.width = max(self.width, x + max(label, len(_name(gpu)) * _LETTER) + _EDGE / 2)
            if path:
                self.shapes.append(self._edge(path, x, parent_row))
            children = [
                (path[self._far], x + label + _EDGE, path, self.rows) for path in self._paths[gpu]
            ]
            children.sort(key=lambda child: not self._paths[child[0]])
            if len(children) > _MOST_CHILDREN + 1:
                children[_MOST_CHILDREN:] = [
                    (f"+{len(children) - _MOST_CHILDREN} more", *children[-1][1:])
                ]
            stack += reversed(children)
            self.rows += not children

    def _edge(self, path: Path, x: float, parent_row: int) -> str:
        colour = _RED if any(link in self._scarce for link in pairwise(path)) else _GREY
        start, end = parent_row * _ROW - 4, self.rows * _ROW - 4
        middle = x - _EDGE / 2
        curve = f"M{x - _EDGE + 4:g} {start}C{middle:g} {start} {middle:g} {end} {x - 4:g} {end}"
        title = escape(" > ".join(map(_name, path)))
        return f'<path d="{curve}" fill="none" stroke="{colour}"><title>{title}</title></path>'


def _name(node: Node) -> str:
    name = "".join(letter if letter.isprintable() else "?" for letter in str(node))
    return name if len(name) <= _LONGEST_NAME else "…" + name[1 - _LONGEST_NAME :]


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {style}>{escape(text)}</text>'
