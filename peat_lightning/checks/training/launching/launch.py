"""Starts the user's command once. Its ranks then stand by, and each run is forked where they are.

So the launcher's work, a queue's wait and the imports are paid for once. Where the command is typed on each node, the
node of rank 0 leads, and the others lend it their ranks.
"""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import xxhash

from peat_lightning.checks.training.launching import startup
from peat_lightning.checks.training.launching.agent import LEAVE, Pulse, RemoteHost, post, pulsing
from peat_lightning.checks.training.launching.command import LAUNCHERS, Command
from peat_lightning.checks.training.launching.hosts import kill
from peat_lightning.checks.training.launching.rank_slots import RankSlot, place_in
from peat_lightning.support.messages import PeatError
from peat_lightning.support.progress import doing

#: What a run imports besides torch. Another environment that lacks one borrows ours.
_COMPILED = ("msgspec", "xxhash", "psutil", "safetensors")
_LENT = (*_COMPILED, "cloudpickle", "lazy_loader", "packaging", "rich", "pygments", "markdown_it", "mdurl")
_OF_A_JOB = ("MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID")
_GRACE = 10
Hello = dict[str, Any]


def _folders_of(*packages: str) -> dict[str, str]:
    specs = filter(None, map(find_spec, packages))
    return {spec.name: str(Path(spec.origin or "").parents[1]) for spec in specs}


class CommandLaunch:
    def __init__(self, command: Command, shared: Path | None, inside: ExitStack, *, is_second: bool) -> None:
        self._shared, self._inside, self._hosts = shared, inside, list[RemoteHost]()
        self._folder = Path(inside.enter_context(TemporaryDirectory(prefix=".peat-", dir=shared))).resolve()
        shutil.copy(startup.__file__, self._folder / "sitecustomize.py")
        scripts = [name for word in command.words if (name := Path(word).name) not in LAUNCHERS]
        settings = {"ours": _folders_of("peat_lightning"), "lent": _folders_of(*_LENT), "scripts": scripts}
        post(self._folder / startup.SETTINGS, settings | {"needs": " ".join(_COMPILED)})
        environment = {name: value for name, value in os.environ.items() if name != startup.SERVING}
        environment |= {"PET_MASTER_PORT": "29517"} if is_second else {}  # the first torchrun holds the usual port
        environment |= command.variables
        paths = filter(None, [str(self._folder), environment.get("PYTHONPATH")])
        environment |= {"PYTHONPATH": os.pathsep.join(paths), "PET_LOG_DIR": str(self._folder / "logs")}
        inside.enter_context(pulsing(self._folder))
        log = inside.enter_context((self._folder / "log").open("wb"))
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        self._process = psutil.Popen(command.words, env=environment, start_new_session=True, **streams)
        inside.callback(self._end)
        #: The folders of the nodes that follow this one, and the answer of the one that it followed.
        self._followers: set[Path] = set()
        self.answer: Any = None

    def _last_words(self) -> str | None:
        if self._process.poll() is None:
            return None
        lines = (self._folder / "log").read_text(errors="replace").strip().splitlines()
        return f"It exited with {self._process.returncode}: {' '.join(lines[-8:])[-1500:]}"

    def _hellos(self) -> dict[int, Hello]:
        hellos = (json.loads(path.read_text()) for path in self._folder.glob("hello-*.json"))
        return {place_in(hello["environment"])[0]: hello for hello in hellos}

    def _meeting(self, hello: Hello) -> Path:
        if self._shared is None:
            raise PeatError("the command spans several nodes; give --shared a folder that all of them see")
        job = repr([hello["environment"].get(name) for name in _OF_A_JOB])
        return self._shared / f".peat-{xxhash.xxh64_hexdigest(job.encode())}.json"

    def slots(self, timeout: float) -> list[RankSlot]:
        """Empty on a node that follows, once the leader has its `answer`."""
        deadline, has_called = time.monotonic() + timeout, False
        while True:
            last_words, hellos = self._last_words(), self._hellos()
            first = hellos[min(hellos)] if hellos else {"environment": {}}
            size = place_in(first["environment"])[1]
            if len(hellos) == size:
                return self._assign_slots([hellos[rank] for rank in range(size)])
            is_elsewhere = self._shared or int(first["environment"].get("LOCAL_WORLD_SIZE", size)) < size
            if is_elsewhere and 0 in hellos and not has_called:
                post(meeting := self._meeting(first), str(self._folder))
                self._inside.callback(meeting.unlink, missing_ok=True)
                has_called = True
            elif is_elsewhere and hellos and 0 not in hellos and self._followed(self._meeting(first)):
                return []
            if last_words is not None:
                raise PeatError(f"the command ended before its script began. {last_words}")
            if time.monotonic() > deadline:
                raise PeatError(
                    f"after {timeout:g} seconds, {len(hellos)} of the command's {size} ranks had begun; give a longer "
                    "--timeout, or start the same peat command on each node, with one --shared folder"
                )
            doing(f"waiting for the ranks ({len(hellos)} of {size})" if hellos else "starting the command")
            time.sleep(0.05)

    def _assign_slots(self, hellos: list[Hello]) -> list[RankSlot]:
        self._hosts = [RemoteHost(Path(hello["mailbox"]), self._last_words) for hello in hellos]
        self._followers = {Path(hello["mailbox"]).parent for hello in hellos} - {self._folder}
        nodes = (f"{hello['node']} {hello['environment'].get('GROUP_RANK')}" for hello in hellos)
        return [
            RankSlot(host, hello["environment"], hello["words"], hello["folder"], node)
            for host, hello, node in zip(self._hosts, hellos, nodes, strict=True)
        ]

    def _followed(self, meeting: Path) -> bool:
        """A check that was killed may have left its call, until the leader replaces that."""

        def leader() -> Path | None:
            with suppress(OSError):
                return Path(json.loads(meeting.read_text()))
            return None

        if not (folder := leader()) or folder == self._folder or not folder.exists():
            return False
        doing("lending its ranks to the node of rank 0")
        pulse, answer, told = Pulse(folder), self._folder / "answer.json", set[int]()
        while leader() == folder and not pulse.has_stopped() and self._last_words() is None:
            for rank, hello in (item for item in self._hellos().items() if item[0] not in told):
                post(folder / f"hello-{rank}.json", hello)
                told.add(rank)
            time.sleep(0.2)
        if answer.exists():
            self.answer = json.loads(answer.read_text())
        elif leader() in (None, folder):
            raise PeatError("the check ended with no verdict on the node of rank 0; see its output")
        return answer.exists()

    def tell_followers(self, answer: Any) -> None:
        for folder in self._followers:
            post(folder / "answer.json", answer)

    def _end(self) -> None:
        """A launcher whose ranks have ended cleans up after itself. srun must, or its job would go on."""
        family = [self._process]
        with suppress(psutil.Error):
            family += self._process.children(recursive=True)
        for host in self._hosts:
            host.ask(LEAVE)
        with suppress(psutil.Error):
            self._process.wait(_GRACE if self._hosts or self.answer else 0)
        for process in family:
            with suppress(psutil.Error):
                process.terminate()
        with suppress(psutil.Error):
            psutil.wait_procs(family, _GRACE)
        kill(family)


@contextmanager
def launched(command: Command, shared: Path | None, *, is_second: bool = False) -> Iterator[CommandLaunch]:
    with ExitStack() as inside:
        yield CommandLaunch(command, shared, inside, is_second=is_second)
