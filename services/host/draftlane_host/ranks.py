"""A target's ranks as processes: how they start, find each other, and end together."""

import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import structlog
import torch
import torch.distributed as dist
import transformers
from torch.multiprocessing.spawn import ProcessException, start_processes

from draftlane_proto.errors import DraftlaneError
from draftlane_runtime.backend.group import Ranks, talking
from draftlane_runtime.backend.mirror import Notice, announced_calls
from draftlane_runtime.loading.load import load_model
from draftlane_runtime.loading.update import follow_update
from draftlane_runtime.model import ModelOptions

_PULSE_SECONDS = 0.5
_POLL_SECONDS = 0.05
_LOADING_SECONDS = 120.0  # the silence allowed while loading, since a compiler may hold the GIL for long
_MEETING = timedelta(minutes=30)  # another machine may still be pulling its image
_GRACE_SECONDS = 2.0  # for the others to end by themselves once one has, and as long again before they are killed
_UNHEALTHY_SECONDS = 1.0  # before a rank that has lost another exits


@contextmanager
def started(run_rank: Callable[..., object], arguments: tuple[object, ...], size: int) -> Iterator[Any]:
    """Starts the ranks on this machine.

    Each gets its rank, the arguments, and the file through which they find each other.
    """
    # A TCPStore would listen on every interface, as gloo and NCCL would on some.
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo" if os.uname().sysname == "Linux" else "lo0"}
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
    with tempfile.TemporaryDirectory() as folder:
        yield start_processes(run_rank, (*arguments, f"{folder}/store"), size, join=False)  # type: ignore[no-untyped-call]


def exit_code(processes: Any) -> int:
    """Waits for all the ranks to end, and returns the exit code. If one fails, torch ends the others."""
    try:
        while not processes.join(timeout=0.25, grace_period=_GRACE_SECONDS):
            pass
    except ProcessException as error:
        if (code := processes.processes[error.error_index].exitcode) < 0:
            structlog.get_logger().error("failed", cause=f"rank {error.error_index} was killed by signal {-code}")
        return 130 if processes.processes[0].exitcode == 130 else 1
    return 0


def join(size: int, rank: int = 0, store_file: str | None = None) -> Ranks:
    """Joins the other ranks, through the file or, with no file, at the address that torchrun gives."""
    # Otherwise gloo's thread preempts one that holds its lock, and spins on that for a time slice: 1.5 ms a
    # collective in place of 0.1.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with talking():
        if store_file:
            dist.init_process_group("gloo", f"file://{store_file}", _MEETING, size, rank)
            return Ranks(rank, size)
        if (actual := int(os.environ["WORLD_SIZE"])) != size:
            raise DraftlaneError(f"torchrun started {actual} ranks, and --tensor-parallel-size is {size}")
        dist.init_process_group("gloo", timeout=_MEETING)
        return Ranks(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))


def require_same_versions(ranks: Ranks, version: str) -> None:
    ranks.require_same(draftlane=version, torch=torch.__version__, transformers=transformers.__version__)


class Pulse:
    """All ranks meet twice a second. If one is missing for `timeout`, or has gone, each of the others exits."""

    def __init__(self, ranks: Ranks, timeout: float, stopped_code: int) -> None:
        self._stopped_code = stopped_code
        self.wants_to_stop = False  # rank 0 then drains, whichever rank was told
        self.is_loading = True
        self.on_loss: Callable[[], None] = lambda: None
        self._is_over = False
        self._rank = ranks.rank
        self._timeout = timeout
        with talking():
            self._group = dist.new_group(timeout=_MEETING)
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def end(self) -> None:
        """Tells the other ranks to exit. Rank 0 calls this once it has made its last call."""
        self._is_over = True
        self._thread.join()

    def lost(self, error: Exception) -> NoReturn:
        self.on_loss()
        structlog.get_logger().error("rank lost", detail=" ".join(str(error).split()))
        time.sleep(_UNHEALTHY_SECONDS)
        os._exit(1)

    def _await(self, work: Any) -> None:
        """Waits for the other ranks. Time in which this process itself did not run is not held against them."""
        waited = 0.0
        while not work.is_completed():
            if waited > max(self._timeout, _LOADING_SECONDS * self.is_loading):
                raise RuntimeError(f"another rank has been silent for {waited:.0f} s")
            time.sleep(_POLL_SECONDS)
            waited += _POLL_SECONDS
        work.wait()

    def _beat(self) -> None:
        has_told = False
        while True:
            flags = torch.tensor([self.wants_to_stop, self._is_over], dtype=torch.int32)
            try:
                self._await(dist.all_reduce(flags, group=self._group, async_op=True))
            except RuntimeError as error:
                self.lost(error)
            if flags[1]:
                if self._rank:
                    os._exit(self._stopped_code)
                return
            if flags[0] and not (self._rank or has_told):
                has_told = True
                signal.raise_signal(signal.SIGTERM)
            time.sleep(_PULSE_SECONDS)


def follow(
    name: str, fields: Mapping[str, Any], on_ready: Callable[[], object], on_error: Callable[[Exception], object]
) -> None:
    """Replays rank 0's calls, as any other rank.

    A pass is queued as soon as it comes, so that the target can run ahead.
    """
    options = ModelOptions(**fields)
    model = load_model(name, options)
    waiting = ThreadPoolExecutor(1)
    copying = ThreadPoolExecutor(1)
    assert isinstance(options.group, Ranks)

    def wait_for(result: Callable[[], object]) -> None:
        try:
            result()
        except Exception as error:
            on_error(error)

    def on_notice(notice: Sequence[int]) -> None:
        if notice[0] == Notice.UPDATE_WEIGHTS:
            follow_update(model, notice)
        elif notice[0] == Notice.WRITE_ADAPTER:
            assert model.runner.adapters
            copying.submit(wait_for, model.runner.adapters.follow(notice))
        else:
            copying.submit(wait_for, model.copier.follow(notice))

    on_ready()
    for call in announced_calls(model.backend, options.group, model.runner.inputs.on_device.words, on_notice):
        waiting.submit(wait_for, model.backend.submit(call))
