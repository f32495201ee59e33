"""All that a store holds in one process."""

from agent_fsm.stores.postgres.database import Database
from agent_fsm.stores.postgres.notifications import Notifications, Payloads
from agent_fsm.stores.postgres.pool import Pool
from agent_fsm.stores.postgres.writer import Writer


class Client:
    def __init__(self, database: Database, *, read_only: bool) -> None:
        payloads = Payloads()
        self.pool = Pool(database, read_only=read_only)
        self.writer = Writer(self.pool, payloads)
        self.notifications = Notifications(self.pool, payloads)

    async def aclose(self) -> None:
        await self.writer.flush()
        if not self.notifications.listeners:  # Another host may still be using this store.
            await self.notifications.aclose()
        await self.pool.close_idle()
