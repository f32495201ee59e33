"""Two workers and 200 conversations, through a kill -9, a freeze and a crash of Postgres. See docs/scaling.md.

It starts its own servers, needs Linux, and exits with 1 if a guarantee is broken. Any arguments are
settings for the Temporal server, as KEY=VALUE.
"""

import asyncio
import itertools
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from agent_fsm import AgentError, AgentHost, Query, errors, events  # noqa: E402
from agent_fsm.integrations.temporal import TemporalHost  # noqa: E402
from agent_fsm.stores.postgres import PostgresStore  # noqa: E402
from benchmarks import drill_audit as audit  # noqa: E402
from benchmarks.drill_agent import BULK, CHARGES, DELIVERIES, agent, records  # noqa: E402
from tests import services  # noqa: E402

CONVERSATIONS = 200
BULK_EVERY = 5
TAKEOVER_TARGET, LATENCY_TARGET = 8, 50
WATCH = 20
"""Seconds from one fault to the next. The frozen worker sleeps for as long, so that waking can't help its figure."""


class Workers:
    def __init__(self, url, address, folder):
        self._command = [sys.executable, HERE / "drill_agent.py", url, address]
        self._folder, self.all = folder, []

    async def start(self):
        log = self._folder / f"worker-{len(self.all)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(self._command, cwd=self._folder, stdout=file, stderr=file)
        self.all.append(process)
        while "Working" not in log.read_text():
            if process.poll() is not None:
                sys.exit(f"A worker did not start:\n{log.read_text()}")
            await asyncio.sleep(0.05)
        return process

    async def wait_for_branch(self, process):
        """Wait until a branch begins a charge in this worker, so that a fault catches one."""
        path = self._folder / CHARGES
        before, give_up = len(records(path)), time.monotonic() + WATCH
        while time.monotonic() < give_up:
            if any(BULK in order and pid == process.pid for order, pid in records(path)[before:]):
                return
            await asyncio.sleep(0.1)

    def close(self):
        for process in self.all:
            process.kill()
            process.wait()


class Load:
    """Each conversation sends two orders, one straight after the other, and waits for both answers."""

    def __init__(self, host):
        self.acknowledged = {f"c{number}": [] for number in range(CONVERSATIONS)}
        self.answers, self._host, self._going = [], host, True
        self._senders = asyncio.gather(*(self._send(id, first) for first, id in enumerate(self.acknowledged)))

    async def _send(self, id, first):
        """Conversations count from different numbers, so that some are in a bulk order at any time."""
        machine = await self._host.open(id)
        orders = (f"{id}-{number}{'' if number % BULK_EVERY else BULK}" for number in itertools.count(first))
        while self._going:
            tickets = [await self._submit(machine, order) for order in itertools.islice(orders, 2)]
            for ticket in tickets:
                with suppress(AgentError):  # The audit reports it.
                    await ticket
                    self.answers.append(time.time())

    async def _submit(self, machine, order):
        while True:
            try:
                ticket = await machine.submit(order, message_id=order)
            except errors.StoreError:
                await asyncio.sleep(0.5)
            else:
                self.acknowledged[machine.id].append(order)
                return ticket

    async def stop(self):
        self._going = False
        with suppress(TimeoutError):  # The audit reports what is still unanswered.
            await asyncio.wait_for(self._senders, 90)


async def latency(host, pause):
    """Milliseconds for a turn with no tool, one at a time: the median and the 95th percentile."""
    machine, times = await host.open(f"latency {pause}"), []
    for _ in range(120):
        start = time.perf_counter()
        await machine.process_message("hello")
        times.append(1000 * (time.perf_counter() - start))
        await asyncio.sleep(pause)
    return statistics.median(times[20:]), statistics.quantiles(times[20:], n=20)[-1]


def cpu_seconds(pids):
    total = 0
    for pid in pids:
        total += sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))
    return total / os.sysconf("SC_CLK_TCK")


def against(value, target, unit):
    return f"{value:.1f} {unit} (target: under {target} {unit}, {'met' if value < target else 'MISSED'})"


async def measure_latency(host, url):
    async with AgentHost(agent) as memory, AgentHost(agent, store=PostgresStore(url)) as direct:
        base, _ = await latency(memory, 0)
        cases = [("Postgres alone", direct, 0), ("Temporal, 0.25 s apart", host, 0.25), ("Temporal, no pause", host, 0)]
        for name, measured, pause in cases:
            median, slow = (figure - base for figure in await latency(measured, pause))
            print(f"Added latency, {name}: {against(median, LATENCY_TARGET, 'ms')}; 95th percentile {slow:.1f} ms")


async def measure_throughput(load, workers, postgres, temporal):
    await asyncio.sleep(5)
    backends = Path(f"/proc/{postgres.process.pid}/task/{postgres.process.pid}/children").read_text().split()
    parts = {
        "workers": [process.pid for process in workers.all],
        "client": [os.getpid()],
        "Postgres": backends,
        "Temporal": [temporal.process.pid],
    }
    before, turns = {name: cpu_seconds(pids) for name, pids in parts.items()}, len(load.answers)
    await asyncio.sleep(WATCH)
    turns = max(1, len(load.answers) - turns)
    costs = [f"{name} {1000 * (cpu_seconds(pids) - before[name]) / turns:.1f} ms" for name, pids in parts.items()]
    print(f"Throughput: {turns / WATCH:.0f} turns a second. CPU per turn: {', '.join(costs)}")


async def strike(workers, postgres):
    """Deal the faults, and say when each began."""
    first, second = workers.all
    await workers.wait_for_branch(first)
    times = {"kill -9": time.time()}
    first.kill()
    await asyncio.sleep(WATCH)
    await workers.start()
    await asyncio.sleep(3)
    await workers.wait_for_branch(second)
    times["freeze"] = time.time()
    second.send_signal(signal.SIGSTOP)
    await asyncio.sleep(WATCH)
    times["wake"] = time.time()
    second.send_signal(signal.SIGCONT)
    await asyncio.sleep(WATCH / 2)
    times["Postgres restart"] = time.time()
    await asyncio.to_thread(postgres.restart, 2)
    await asyncio.sleep(WATCH / 2)
    return times


async def wait_for_deliveries(store):
    with suppress(TimeoutError):  # The audit reports what is still owed.
        async with asyncio.timeout(30):
            while await store.list(Query(owing=True)):
                await asyncio.sleep(0.2)


async def read_journals(store, ids):
    """Those of the conversations, and those of their branches."""
    parents = {id: await store.read(id) for id in ids}
    keys = [f"{id}/{start.key}" for id in ids for start in audit.only(events.BranchStarted, parents[id])]
    return parents, {id: await store.read(id) for id in keys}


def report_takeovers(times, parents, children):
    """Print them, and yield each fault that caught too little to show anything."""
    for (fault, since), until in zip(times.items(), [*list(times.values())[1:], time.time()], strict=True):
        turns, branches = (audit.takeovers(journals.values(), since, until) for journals in (parents, children))
        moved = f"After the {fault}: {len(turns)} turns and {len(branches)} branches changed owner"
        if fault not in ("kill -9", "freeze"):
            print(moved)
        elif turns and branches:
            print(f"{moved}, the last in {against(max(turns + branches), TAKEOVER_TARGET, 's')}")
        else:
            yield f"{moved}, so the drill shows too little about it"


async def drill(postgres, temporal, folder):
    workers = Workers(postgres.url(), temporal.address, folder)
    try:
        await asyncio.gather(workers.start(), workers.start())
        async with TemporalHost(agent, store=PostgresStore(postgres.url()), temporal=temporal.address) as host:
            await measure_latency(host, postgres.new_database())
            load = Load(host)
            await measure_throughput(load, workers, postgres, temporal)
            times = await strike(workers, postgres)
            await load.stop()
            await wait_for_deliveries(host.store)
            parents, children = await read_journals(host.store, load.acknowledged)
        size = services.execute(postgres.url(), "SELECT pg_total_relation_size('agent_fsm.appends')")[0][0]
        killed, *others = workers.all
        survived = all(process.poll() is None for process in others)
    finally:
        workers.close()

    charges = [order for order, _ in records(folder / CHARGES)]
    deliveries = [audit.Delivery(id, *rest) for id, *rest in records(folder / DELIVERIES) if id in parents]
    breaches = [
        *audit.check_turns(load.acknowledged, parents),
        *audit.check_charges(parents | children, charges),
        *audit.check_branches(load.acknowledged, parents),
        *audit.check_deliveries(load.acknowledged, deliveries, killed.pid),
        *report_takeovers(times, parents, children),
        *([] if survived else ["a worker died unasked"]),
    ]
    sent = sum(map(len, load.acknowledged.values()))
    repeats = len(deliveries) - len({delivery.message_id for delivery in deliveries})
    print(f"{sent} messages acknowledged, {len(children)} branches, {len(charges)} charges")
    print(f"{len(deliveries)} deliveries, of which {repeats} were repeats")
    print(f"{size / sent / 1000:.1f} KB of journal per turn")
    print(f"{os.cpu_count()} cores; load average {os.getloadavg()[0]:.1f} at the end")
    sound = "None lost, none out of order, none charged twice. Only deliveries that the kill cut off were repeated."
    print("\n".join(f"FAILED: {breach}" for breach in breaches) or sound)
    return not breaches


def main():
    print(f"Load average {os.getloadavg()[0]:.1f} at the start. This takes about four minutes.", flush=True)
    try:
        with (
            services.Postgres(fsync=True) as postgres,
            services.Temporal(*sys.argv[1:]) as temporal,
            tempfile.TemporaryDirectory() as folder,
        ):
            sys.exit(0 if asyncio.run(drill(postgres, temporal, Path(folder))) else 1)
    except services.MissingProgramError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
