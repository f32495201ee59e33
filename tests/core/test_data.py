import random
from dataclasses import dataclass
from typing import Annotated, Any
from uuid import uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, Field, RootModel, model_validator
from pydantic_core import to_json

from agent_fsm.core.errors import InputError
from agent_fsm.core.patches import apply
from agent_fsm.core.workflow.data import Draft, read, read_back
from agent_fsm.stores.codec import decode, encode


class Job(BaseModel):
    name: str = ""
    done: bool = False
    tags: set[str] = set()


@dataclass
class Box:
    tags: set[str]


class Data(BaseModel):
    jobs: list[Job] = [Job(name="a"), Job(name="b"), Job(name="c")]
    twins: list[Job] = [Job(), Job(), Job()]
    owner: Job | None = Job(name="Ann")
    words: list[str] = ["a", "b", "c"]
    flags: list[bool] = [False, False, False]
    counts: dict[str, int] = {"a": 1, "b": 2, "c": 3}
    tags: set[str] = {"m", "n", "o"}
    groups: dict[int, frozenset[str]] = {1: frozenset("abc")}
    pairs: set[frozenset[str]] = {frozenset("abc"), frozenset("def")}
    box: Box = Box({"a", "b"})
    rooted: RootModel[set[str]] = RootModel[set[str]]({"a", "b"})
    loose: Any = [1, {"id": 1, "n": 0}]
    picks: list[int] = Field([], max_length=1)
    text: str = "x" * 200
    balance: int = 100
    spent: int = 0

    @model_validator(mode="after")
    def covered(self):
        assert self.spent <= self.balance, "overdrawn"
        return self


def draft_of(data, code, model=Data):
    """A draft after some code, in which `d` is the data."""
    draft = Draft(model, data)
    exec(code, {"d": draft.value, "Job": Job})
    return draft


def commit(draft, current):
    for event in decode(map(encode, draft.changes(current, "m")), "The test"):
        current = apply(current, event.patch)
    return current


def at_once(*codes, data=None, model=Data):
    """The value after some calls that all began on the same data, and finished in order."""
    data = Draft(model, {}).dump() if data is None else data
    for draft in [draft_of(data, code, model) for code in codes]:
        data = commit(draft, data)
    return Draft(model, data).value


stored_or_defaulted = pytest.mark.parametrize("data", [None, {}], ids=["stored", "defaulted"])


@stored_or_defaulted
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("d.balance -= 1", "d.spent += 1"),
        ("d.counts['a'] = 5", "del d.counts['b']"),
        ("d.counts['a'] = 5", "d.counts = {**d.counts, 'z': 1}"),
        ("d.counts['b'] = 5", "d.counts['a'] = d.counts.pop('a')"),
        ("d.owner.name = 'Bo'", "d.owner.done = True"),
        ("d.jobs[0].name = 'z'", "d.jobs[0].done = True"),
        ("d.jobs[0].tags.add('x')", "d.jobs[0].tags.add('y')"),
        ("d.jobs[2].done = True", "d.jobs.append(Job())"),
        ("d.jobs[2].done = True", "d.jobs.pop(0)"),
        ("d.jobs[1].done = True", "d.jobs.insert(0, Job())"),
        ("d.jobs[1].done = True", "d.jobs = [*d.jobs[1:], Job()]"),
        ("d.jobs.pop(2)", "d.jobs.pop(0)"),
        ("d.twins[0].done = True", "d.twins[1].done = True"),
        ("d.twins[1].done = True", "d.twins.pop(0)"),
        ("d.flags[0] = True", "d.flags[1] = True"),
        ("d.flags[2] = True", "d.flags.append(False)"),
        ("d.words[1] = 'z'", "d.words.pop(0)"),
        ("d.words.remove('a'); d.words.append('x')", "d.words.remove('c')"),
        ("d.words.clear()", "d.words.append('z')"),
        ("d.tags.add('x')", "d.tags ^= {'m', 'y'}"),
        ("d.tags.remove('m')", "d.tags.remove('n')"),
        ("d.groups[1] |= {'x'}", "d.groups[1] -= {'a'}"),
        ("d.pairs.add(frozenset('xy'))", "d.pairs.remove(frozenset('abc'))"),
        ("d.box.tags.add('x')", "d.box.tags.remove('a')"),
        ("d.rooted.root.add('x')", "d.rooted.root.remove('a')"),
    ],
)
def test_disjoint_writes_merge_in_either_order(first, second, data):
    expected = draft_of({}, f"{first}; {second}").value
    assert at_once(first, second, data=data) == at_once(second, first, data=data) == expected


def test_appends_to_one_list_are_all_kept():
    assert at_once("d.words.append('x')", "d.words += ['x', 'y']").words == list("abcxxy")


@stored_or_defaulted
@pytest.mark.parametrize(
    ("first", "second", "path"),
    [
        ("d.balance -= 10", "d.balance -= 10", "balance"),
        ("d.text += 'a'", "d.text += 'b'", "text"),
        ("d.counts['z'] = 1", "d.counts['z'] = 1", "counts.z"),
        ("del d.counts['a']", "d.counts['a'] += 1", "counts.a"),
        ("d.counts['a'] = d.counts.pop('a')", "d.counts['b'] = d.counts.pop('b')", "counts"),
        ("d.tags.add('x')", "d.tags.add('x')", "tags"),
        ("d.tags.remove('m')", "d.tags.remove('m')", "tags"),
        ("d.jobs.pop(0)", "d.jobs.pop(0)", "jobs.0"),
        ("d.flags.pop(0)", "d.flags.pop(0)", "flags"),
        ("d.flags.pop(0)", "d.flags[0] = True", "flags"),
        ("d.words[:] = 'bcd'", "d.words[1] = 'z'", "words"),
        ("d.twins.pop(0)", "d.twins[0].done = True", "twins.0"),
        ("d.jobs[0] = Job(name='z')", "d.jobs[0].done = True", "jobs.0"),
        ("d.jobs.reverse()", "d.jobs[0].done = True", "jobs.0"),
        ("d.loose[1] = {'id': 2, 'n': 0}", "d.loose[1]['n'] = 1", "loose.1"),
        ("d.owner = Job(name='Bo')", "d.owner.done = True", "owner"),
        ("d.owner = None", "d.owner.tags.add('x')", "owner"),
        ("d.picks.append(1)", "d.picks.append(2)", "picks"),
        ("d.balance = 50", "d.spent = 60", "(balance|spent)"),
    ],
)
def test_the_later_of_two_conflicting_writes_is_refused(first, second, path, data):
    for codes in [(first, second), (second, first)]:
        with pytest.raises(InputError, match=f"'{path}"):
            at_once(*codes, data=data)


def test_a_reset_to_the_first_value_is_a_replacement():
    data = Draft(Data, {}).dump()
    data = commit(draft_of(data, "d.owner.name = 'Bo'"), data)
    with pytest.raises(InputError, match="'owner'"):
        at_once("d.owner = Job(name='Ann')", "d.owner.done = True", data=data)


@pytest.mark.parametrize(
    "code",
    ["d.loose[0] = True", "d.loose[1]['n'] = 0.0", "d.loose[1] = {'n': 0, 'id': 1}", "d.loose[1]['id'] = None"],
)
def test_a_change_that_equality_would_miss_is_kept(code):
    assert to_json(at_once("d.spent = 1", code).loose) == to_json(draft_of({}, code).value.loose)


def test_the_stored_order_of_a_set_is_not_a_change():
    data = Draft(Data, {}).dump()
    for members in [data["tags"], data["groups"]["1"], data["pairs"], *data["pairs"], data["rooted"]]:
        members.reverse()
    assert Draft(Data, data).changes(data, "m") == []


@pytest.mark.parametrize(
    "code",
    [
        "d.jobs[250].done = True",
        "d.jobs[250] = Job()",
        "d.jobs.insert(0, Job()); del d.jobs[250]",
        "d.jobs.append(d.jobs.pop(0))",
        "d.jobs = [job.model_copy() for job in d.jobs[1:]]",
        "d.words = d.words[3:] + ['z']",
        "d.flags = d.flags[3:] + [True]",
        "d.flags[5] ^= True; d.flags[400] ^= True",
        "d.tags ^= {'7', 'new'}",
        "d.text += 'more'",
        "d.counts['7'] = d.counts.pop('7')",
        "d.counts = {'400': 0, **d.counts}",
        "d.counts = {**d.counts, '7': 1}",
    ],
)
def test_a_patch_grows_with_the_change_and_not_with_the_data(code):
    names, chance = [str(n) for n in range(500)], random.Random(0)
    big = {"words": names, "tags": names, "text": "".join(names), "counts": dict.fromkeys(names, 0)}
    big |= {"jobs": [{"name": name} for name in names], "flags": [chance.random() < 0.5 for _ in names]}
    data = Draft(Data, big).dump()
    draft = draft_of(data, code)
    (event,) = draft.changes(data, "m")
    assert len(to_json(event.patch)) < 150
    assert Draft(Data, apply(data, event.patch)).value == draft.value


class Newer(BaseModel):
    token: str = Field(default_factory=lambda: uuid4().hex)
    note: str = ""
    code: Annotated[str, AfterValidator(str.upper)] = ""
    jobs: Annotated[list[Job], AfterValidator(lambda jobs: sorted(jobs, key=lambda job: job.name))] = []


def test_calls_see_the_same_random_default_and_it_is_stored():
    value = at_once("d.code = 'X'", "d.note = d.token", data={}, model=Newer)
    assert value.note == value.token
    assert at_once("d.note = 'n'", "d.token = 't'", data={}, model=Newer).token == "t"
    old = {}
    assert read(Newer, old).token == Draft(Newer, old).value.token != read(Newer, {}).token


def test_tidying_by_a_validator_is_not_a_conflict():
    data = {"code": "low", "jobs": [{"name": "b"}, {"name": "a"}], "dropped": 1}
    value = at_once("d.jobs[0].done = True", "d.code += 'ER'; d.jobs[1].done = True", data=data, model=Newer)
    assert (value.code, value.jobs) == ("LOWER", [Job(name="a", done=True), Job(name="b", done=True)])


def test_a_write_does_not_land_on_an_item_that_a_validator_moved_into_its_place():
    data = Draft(Newer, {"jobs": [{"name": name} for name in "abc"]}).dump()
    with pytest.raises(InputError, match=r"'jobs\.0'"):
        at_once("d.jobs[0].name = 'z'", "d.jobs[0].done = True", data=data, model=Newer)


def test_a_commit_can_be_tried_again_on_later_data():
    data = Draft(Data, {}).dump()
    draft = draft_of(data, "d.words[1] = 'z'")
    assert commit(draft, data)["words"] == ["a", "z", "c"]
    assert commit(draft, commit(draft_of(data, "d.words.pop(0)"), data))["words"] == ["z", "c"]


def test_data_that_a_store_could_not_give_back_is_refused():
    class Loose(BaseModel, ser_json_inf_nan="constants"):
        ratio: float = 0
        tree: Any = None

    for code in ["d.ratio = float('inf')", "for _ in range(190): d.tree = [d.tree]"]:
        with pytest.raises(InputError, match="can't be stored"):
            at_once(code, model=Loose)


@pytest.mark.parametrize("text", [b"", b"1,2", b"1],[2"])
def test_only_one_json_value_is_read_back(text):
    with pytest.raises(ValueError):
        read_back(text + b" " * 300)


class Queue(BaseModel):
    jobs: list[Job]


steps = st.tuples(st.sampled_from(["done", "tag", "pop", "insert", "append", "replace", "move"]), st.integers(0, 9))


def work(jobs, steps, caller):
    """Take some steps. Return what was done, as (job's name, deed), for the oracle."""
    deeds = []
    for number, (step, index) in enumerate(steps):
        index, new = index % len(jobs), Job(name=f"{caller}-{number}")
        job = jobs[index]
        if step == "done" and not job.done:
            job.done = True
            deeds.append((job.name, "done"))
        if step == "tag":
            job.tags.add(new.name)
            deeds.append((job.name, new.name))
        if step in ("pop", "replace"):
            deeds.append((jobs.pop(index).name, "removed"))
        if step in ("insert", "append", "replace"):
            jobs.insert(len(jobs) if step == "append" else index, new)
            deeds.append((new.name, "added"))
        if step == "move":
            jobs.append(jobs.pop(index))
    return deeds


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.lists(steps, max_size=2)), min_size=2, max_size=4))
def test_every_accepted_write_lands_once_on_its_own_item(calls):
    data = began = Draft(Queue, {"jobs": [{"name": name} for name in "abcdefghi"]}).dump()
    expected = {name: set() for name in "abcdefghi"}
    touched, moved = set(), False
    for caller, (begins_now, steps) in enumerate(calls):
        if begins_now:
            began, touched, moved = data, set(), False
        draft = Draft(Queue, began)
        deeds = work(draft.value.jobs, steps, caller)
        names, shifts = {name for name, _ in deeds}, any(step in ("move", "insert", "replace") for step, _ in steps)
        try:
            data = commit(draft, data)
        except InputError:
            assert names & touched or shifts or moved
            continue
        touched, moved = touched | names, moved or shifts
        for name, deed in deeds:
            if deed == "added":
                expected[name] = set()
            elif deed == "removed":
                del expected[name]
            else:
                assert deed not in expected[name]
                expected[name].add(deed)
        jobs = Draft(Queue, data).value.jobs
        assert len(jobs) == len(expected)
        assert {job.name: job.tags | ({"done"} if job.done else set()) for job in jobs} == expected
