"""Which transitions apply in an innermost state: its own, and then those of its parents."""

from collections.abc import Mapping, Sequence

from agent_fsm.core.workflow.parts import State, Transition

type Exits = dict[str, list[Transition]]
"""Transitions by who takes them, in the order in which they are tried.

Beside the `takers` there is "watch": the automatic transitions of a parent that has no final
child to wait for, whose guards are read between steps.
"""


def contest(taker: str, transition: Transition) -> tuple[str, str]:
    """Of transitions with the same contest, the first whose guard holds is taken."""
    return taker, transition.trigger if taker in ("model", "app") else ""


def passing(state: State, own: Sequence[Transition]) -> Transition | None:
    """The transition that leaves a state at once, if it has nothing to do and an unguarded way out."""
    if state.replaces_model or state.converses or state.states:
        return None
    return next((each for each in own if each.takers == ("auto",) and not each.guard), None)


def exits_of(path: Sequence[State], own: Mapping[str, Sequence[Transition]]) -> Exits:
    """The exits of the last state of a path, less the inherited ones that can never be taken there."""
    *parents, leaf = path
    exits: Exits = {}
    for transition in own[leaf.name]:
        for taker in transition.takers:
            exits.setdefault(taker, []).append(transition)
    decided = {contest(taker, each) for taker in exits for each in exits[taker] if not each.guard}
    idle = (
        {"model", "watch"}
        if passing(leaf, own[leaf.name])
        else {"model"}
        if leaf.replaces_model
        else set()
    )
    for parent in reversed(parents):
        if parent.on_enter:  # If that fails, the failure transitions further in don't apply.
            decided.discard(("failure", ""))
        for transition in own[parent.name]:
            for taker in transition.takers:
                if taker == "auto" and not (leaf.final and parent is parents[-1]):
                    if parent.can_finish or not transition.guard:
                        continue
                    taker = "watch"
                key = contest(taker, transition)
                # A parent's deadline began earlier, so none further in is sure to come first.
                if taker == "deadline" or not (taker in idle or key in decided):
                    exits.setdefault(taker, []).append(transition)
                    if not transition.guard:
                        decided.add(key)
    return exits
