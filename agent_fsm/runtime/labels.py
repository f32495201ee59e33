"""A machine's labels."""

from collections.abc import Mapping

from agent_fsm.core.labels import relabel
from agent_fsm.runtime.loop import on_host_loop
from agent_fsm.runtime.session import Session
from agent_fsm.stores.base import require_label_index


class Labelled:
    """The part of ChatAgentStateMachine that reads and sets labels."""

    _session: Session

    @property
    def labels(self) -> Mapping[str, str]:
        """A copy of the conversation's labels."""
        return dict(self._session.conversation.labels)

    @on_host_loop
    async def label(self, /, **changes: str | None) -> None:
        """Set labels, as in `label(owner="ada")`, and leave the others. None removes one. It waits for no turn."""
        require_label_index(self._session.resources.store)
        await self._session.append_input(lambda conversation: relabel(conversation, changes))
