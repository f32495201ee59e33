import io
import sys
import unicodedata

from agent_fsm import AssistantMessage, TextDelta, events
from agent_fsm.cli.terminal import Screen, one_line, printable
from agent_fsm.cli.view import View


def test_no_control_character_survives():
    everything = "".join(map(chr, range(sys.maxunicode + 1)))
    assert {c for c in printable(everything) if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp")} == {"\t", "\n"}
    assert not [c for c in one_line(everything) if unicodedata.category(c) == "Cc"]


def test_ordinary_text_is_left_alone():
    text = "naïve 日本語 עברית 👩\u200d💻 [red]\\n\tx\n"
    assert printable(text) == text
    assert printable("a\r\nb") == "a\nb"


def shown(deltas, whole):
    file = io.StringIO()
    view = View(Screen(file), None)
    for delta in deltas:
        view.show(TextDelta(delta, 1))
    view.show(events.ModelResponded(AssistantMessage(whole), "model", 1, 0))
    return file.getvalue()


def test_an_answer_is_shown_whole_whichever_deltas_were_missed():
    assert shown(["a ", "b ", "c"], "a b c") == shown([], "a b c") == shown(["a "], "a b c") == "a b c\n"
    assert shown(["\n", "a"], "a") == "\na\n"
    assert shown(["a ", "c"], "a b c").endswith("\na b c\n")
