import re
import sys
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest

from agent_fsm.core.chart import Chart, Edge
from agent_fsm.core.errors import ConfigurationError, InputError, MissingExtraError
from agent_fsm.core.lifecycle import LIFECYCLE
from agent_fsm.diagram import Diagram

TIMES = "\N{MULTIPLICATION SIGN}"
DOOR = Chart(
    "door",
    ["Shut", "Open", "Gone"],
    [Edge("Shut", "open", "Open", "if unlocked"), Edge("Open", "shut", "Shut"), Edge("Shut", "remove", "Gone")],
    final=["Gone"],
)
OPEN, SHUT, _ = DOOR.edges
AWKWARD = [
    'say "hi"',
    "two\nlines",
    "<script>alert(1)</script>",
    "\\N \\G \\n \\\\ \\",
    "&amp; &#65; #35;",
    "end",
    "state x",
    "direction LR",
    "`a` **b** _c_ $$d$$ fa:fa-x",
    "%%{init: {}}%%",
    "a|b]]>-->c;",
    "<!-- a --> <title>b</title>",
    "日本語 مرحبا",
]


def drawn(diagram):
    """The classes and lines of text of each group in the SVG, by id."""
    return {
        group.get("id"): (set(group.get("class").split()), [text.text for text in group.findall("{*}text")])
        for group in ElementTree.fromstring(diagram.svg).iterfind(".//{*}g")
    }


def chart_saying(text):
    return Chart(text, [text], [Edge(text, text, text, text)])


def test_a_chart_alone_marks_its_initial_and_final_states_and_subdues_nothing():
    groups = drawn(Diagram(DOOR))
    assert groups["state-0"] == ({"node", "plain", "initial"}, ["Shut"])
    assert groups["state-2"] == ({"node", "plain", "final"}, ["Gone"])
    assert groups["edge-0"] == ({"edge", "plain"}, ["open", "if unlocked"])


def test_a_path_is_counted_and_the_rest_subdued():
    diagram = Diagram(DOOR, "Open", iter([OPEN, SHUT, OPEN, Edge("Open", "slam", "Nowhere")]))
    groups = drawn(diagram)
    assert groups["edge-0"] == ({"edge", "taken"}, [f"open {TIMES}2", "if unlocked"])
    assert groups["edge-2"] == ({"edge", "untaken"}, ["remove"])
    for index, kind in enumerate(["visited", "current", "unvisited"]):
        assert kind in groups[f"state-{index}"][0]
    assert f's0 -->|"open {TIMES}2<br>if unlocked"| s1' in diagram.mermaid
    assert 's0 -.->|"remove"| s2' in diagram.mermaid
    assert re.findall(r"linkStyle (\d)", diagram.mermaid) == ["1", "2"]


def test_a_move_is_counted_once_when_two_edges_fit_it():
    chart = Chart("twins", ["A", "B"], [Edge("A", "go", "B", "if x"), Edge("A", "go", "B", "if y")])
    assert Diagram(chart, path=chart.edges[:1]).dot.count(TIMES) == 1


def test_a_parent_is_a_box_whose_edges_are_drawn_once_and_counted_from_any_child():
    edges = [
        Edge("A", "on", "B"),
        Edge("P", "out", "Z"),
        Edge("Z", "back", "P", history="deep"),
        Edge("P", "anew", "P"),
    ]
    chart = Chart("nested", ["P", "A", "B", "Z"], edges, parents={"A": "P", "B": "P"})
    moves = ["A out Z", "Z back A", "A on B", "B out Z", "Z back B", "B anew A"]
    diagram = Diagram(chart, "A", [Edge(*move.split()) for move in moves])
    groups = drawn(diagram)
    assert groups["state-0"] == ({"cluster", "parent", "current", "initial"}, ["P"])
    assert [groups[id][1] for id in ("edge-1", "edge-2")] == [[f"out {TIMES}2"], [f"back {TIMES}2"]]
    assert (groups["stem-3"][1], diagram.svg.count(">H*<")) == ([f"anew {TIMES}1"], 1)
    assert re.search(r'subgraph s0\["P"\].*s1\("A"\).*s0_deep.*\n    end\n    s3', diagram.mermaid, re.DOTALL)
    assert (diagram.mermaid.count("out"), re.findall(r"linkStyle (\S+)", diagram.mermaid)) == (
        1,
        ["2", "3", "4", "5,6"],
    )


@pytest.mark.parametrize("text", ["<b>\\N &amp; ]", "end"])
def test_a_parents_name_stays_text(text):
    diagram = Diagram(Chart("nested", [text, "A"], [], parents={"A": text}))
    assert drawn(diagram)["state-0"][1] == [text]
    assert re.search(r'subgraph s0\["[\w #;]+"\]\n', diagram.mermaid)


def test_an_unknown_current_state_is_refused():
    with pytest.raises(InputError, match="no state 'Ajar'"):
        Diagram(DOOR, "Ajar")


@pytest.mark.parametrize("text", AWKWARD)
def test_names_stay_text_in_dot_and_svg(text):
    groups = drawn(Diagram(chart_saying(text)))
    assert groups["state-0"][1] == text.splitlines()
    assert groups["edge-0"][1] == text.splitlines() * 2


@pytest.mark.parametrize("text", AWKWARD)
def test_names_stay_text_in_mermaid(text):
    label = re.search(r'^    s0\("(.*)"\)$', Diagram(chart_saying(text)).mermaid, re.MULTILINE)[1]
    assert re.fullmatch(r"([^\W_]| |#\d+;|<br>)+", label)
    assert "direction " not in label
    assert re.sub(r"#(\d+);", lambda match: chr(int(match[1])), label.replace("<br>", "\n")) == text


def test_control_characters_are_spelt_out_and_blank_names_draw():
    assert drawn(Diagram(chart_saying("\x00\x1b\ud800")))["state-0"][1] == ["\\x00\\x1b\\ud800"]
    assert "edge-0" in drawn(Diagram(chart_saying(" ")))


@pytest.mark.parametrize(
    ("suffix", "start"),
    [
        (".mmd", b"flowchart"),
        (".md", b"```mermaid\nflowchart"),
        (".dot", b"digraph"),
        (".gv", b"digraph"),
        (".svg", b"<svg"),
        (".PNG", b"\x89PNG"),
    ],
)
def test_save_picks_the_format_by_suffix_and_prints_nothing(tmp_path, capfd, suffix, start):
    path = tmp_path / "new" / f"chart{suffix}"
    assert Diagram(LIFECYCLE).save(str(path)) == path
    assert path.read_bytes().startswith(start)
    assert capfd.readouterr() == ("", "")


def test_save_refuses_an_unknown_suffix_and_an_unwritable_path(tmp_path):
    with pytest.raises(InputError, match=r"chart\.pdf.*\.mmd, \.md"):
        Diagram(DOOR).save(tmp_path / "new" / "chart.pdf")
    assert not list(tmp_path.iterdir())
    (tmp_path / "folder.mmd").mkdir()
    with pytest.raises(InputError, match="Can't write"):
        Diagram(DOOR).save(tmp_path / "folder.mmd")


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems always have fonts.")
def test_with_no_fonts_a_png_is_refused_and_an_svg_still_drawn(tmp_path, monkeypatch):
    (tmp_path / "fonts.conf").write_text(f"<fontconfig><cachedir>{tmp_path}</cachedir></fontconfig>")
    monkeypatch.setenv("FONTCONFIG_FILE", str(tmp_path / "fonts.conf"))
    with pytest.raises(ConfigurationError, match="no font"):
        Diagram(DOOR).save(tmp_path / "door.png")
    assert drawn(Diagram(DOOR))["state-0"][1] == ["Shut"]


def test_the_same_diagram_is_drawn_every_time_from_any_thread():
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: Diagram(LIFECYCLE, "Ready", LIFECYCLE.edges[:4]).svg, range(4)))) == 1


def test_a_notebook_gets_svg_or_without_the_extra_mermaid(monkeypatch):
    diagram = Diagram(DOOR)
    assert diagram._repr_mimebundle_() == {"image/svg+xml": diagram.svg}
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    assert diagram.mermaid in diagram._repr_mimebundle_()["text/markdown"]
    with pytest.raises(MissingExtraError, match=r"\[diagrams\]"):
        _ = diagram.svg
