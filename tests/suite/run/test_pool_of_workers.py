"""The supervisor always ends, whatever becomes of its workers. These are stand-ins, on a clock."""

import random

import pytest

from greenproof.run import supervisor
from greenproof.run.schedule import DIGESTS
from greenproof.support import files
from greenproof.support.channel import WorkerDied
from greenproof.support.settings import Settings

GROUPS = ["a", "b", "b", "c", "d", "a", DIGESTS, DIGESTS]
PLAN = [
    {"id": f"check{number}", "requirement": "1.1", "cause": None, "group": group}
    for number, group in enumerate(GROUPS)
]


class Machine:
    """Draws when each message arrives, which check crashes, and when the device goes away."""

    def __init__(self, seed, device):
        self.draw, self.device, self.now, self.workers = random.Random(seed), device, 0, 0
        self.fatal = self.draw.choice([each["id"] for each in PLAN] + ["probe"] * 2)
        self.ran_in = {}
        self.is_lost, self.will_be_lost = False, self.draw.random() < 0.4

    def wait(self, _):
        self.now += 1
        assert self.now < 2000, "the run never ends"

    def clear(self):
        pass


class Worker:
    def __init__(self, machine):
        self.machine, self.messages, self.due = machine, [], 0
        machine.workers += 1

    def send(self, check=None, settled=(), wants_fingerprint=False, **_):
        machine = self.machine
        self.due = machine.now + machine.draw.choice([1, 3, 40])
        if check:
            machine.ran_in[check] = self
            result = {"id": check, "requirement": "1.1", "status": "pass"}
            finished = {"check": result, "printed": 0, "is_usable": True, "observed": {}}
            self.messages = [{"event": "started", "printed": 0}]
            self.messages += ["die" if check == machine.fatal else {"event": "finished"} | finished]
        elif machine.is_lost:
            self.messages = [{"event": "refused", "message": "gone", "code": 3}]
        else:
            probe = [{"event": "probing", "name": "float16"}, "die"]
            self.messages = [
                {"event": "opened", "device": machine.device, "environment": {}, "notice": None},
                {"event": "planned", "selected": PLAN, "deselected": [], "free_memory": []},
                *(probe if machine.fatal == "probe" and not settled else []),
                {"event": "settled"},
                {"event": "ready", "limits": "digest" if wants_fingerprint else None},
            ]

    def poll(self, _):
        if not self.messages or self.machine.now < self.due:
            return None
        if self.messages[0] == {"event": "settled"}:  # the fingerprint takes a while
            self.due = self.machine.now + self.machine.draw.choice([0, 60])
        if (message := self.messages.pop(0)) == "die":
            self.machine.is_lost = self.machine.will_be_lost
            raise WorkerDied("the worker was killed")
        return message

    def output(self, *_):
        return None

    def end(self):
        pass


@pytest.mark.parametrize("jobs", [1, 2, 3, 4])
def test_every_run_ends_and_keeps_the_crash(monkeypatch, make_run, jobs):
    for seed in range(300):
        machine = Machine(seed, files.plain(make_run().device))
        monkeypatch.setattr(supervisor, "Worker", lambda *_, machine=machine: Worker(machine))
        run = supervisor.Supervisor(Settings(), 300, lambda _: None, jobs=jobs, _arrivals=machine)
        run.wants_fingerprint, had = True, set()
        run.on_result = lambda _, run=run, had=had: had.add(run.fingerprint)
        run.run()
        assert had <= {"digest"}, seed
        errors = [check.id for check in run.checks.values() if check.status == "error"]
        assert errors == ([] if machine.fatal == "probe" else [machine.fatal]), seed
        assert not run.pending or (machine.is_lost and "did not come back" in run.stopped), seed
        assert machine.workers < 12, seed
        if machine.fatal == "probe" and not machine.is_lost:
            assert machine.ran_in["check0"] is machine.ran_in["check5"], seed
