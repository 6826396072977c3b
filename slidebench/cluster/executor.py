"""Commands hand their heavy work to an executor, which is this process or a cluster."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from slidebench.cache.store import Cache
from slidebench.cluster.dispatch import Cluster, Done, Stage, open_cluster
from slidebench.cluster.payload import Reply, Requirements
from slidebench.grouping import grouped
from slidebench.models.weights import fetch_all

_MAX_BATCH_BYTES = 4e9
_MAX_BATCH_SLIDES = 64
_BATCHES_A_WORKER = 4


@dataclass(frozen=True)
class Job:
    """A job computes one entry of the cache. Only its `run` travels to a worker."""

    key: str
    is_cached: bool
    run: Callable[[], object]
    needs: Requirements
    owner: str
    """The seconds that the job takes are counted under this name."""


FindJobs = Callable[[], Iterable[Job]]


class Executor:
    """An executor has its cluster do the work, or without one does it in this process."""

    def __init__(self, device: str, cluster: Cluster | None = None) -> None:
        self.cluster = cluster
        self.device = device
        """The device of whoever does the heavy work."""
        self.own_device = "cpu" if cluster else device
        """The device of this process, which computes whatever the cache still lacks."""

    def run(self, stage: Stage, items: list[str], size_of: Callable[[str], int] = len) -> Done:
        """Does a stage's work on the items now. Workers get batches of about equal size."""
        if self.cluster is None:
            return Done([(items, Reply(stage.work(items)))])
        sizes = {item: size_of(item) for item in items}
        return self.cluster.run(stage, batches_by_size(sizes, self.cluster.size))

    def run_ahead(
        self,
        label: str,
        find: FindJobs,
        kept: Callable[[], object],
        wait_for: FindJobs | None = None,
    ) -> dict[str, float]:
        """Has workers do the jobs that the cache lacks, and returns their seconds by owner. `kept`
        changes when a job saves part of its work. It then waits until `wait_for`, or else `find`,
        shows nothing missing.

        Without workers nothing runs ahead: each result is computed when it is first needed, so
        that it is never read back and the first encoder is written before the second begins.
        """
        if self.cluster is None:
            return {}
        jobs = _missing(find)
        checkpoints = (model.checkpoint for model in _needs_of(jobs).models)
        if absent := [weights for weights in checkpoints if weights and not weights.local()]:
            fetch_all(absent)
            jobs = _missing(find)  # A download may bring other weights than the cache remembered.
        seconds: dict[str, float] = defaultdict(float)
        if jobs:
            runs, needs = [job.run for job in jobs], _needs_of(jobs)
            stage = Stage(label, lambda batch: runs[batch[0]](), needs, kept=lambda _: kept())
            done = self.cluster.run(stage, [[number] for number in range(len(jobs))])
            for (number,), reply in done.replies:
                seconds[jobs[number].owner] += reply.seconds
            self.cluster.wait_to_see(partial(_missing, wait_for or find))
        return seconds


@contextmanager
def open_executor(cluster: str | None, device: str, cache: Cache) -> Iterator[Executor]:
    """Gives the executor that --cluster and --device ask for."""
    with open_cluster(cluster, device, cache) as workers:
        yield Executor(device, workers)


def batches_by_size(sizes: Mapping[str, int], workers: int) -> list[list[str]]:
    """The largest go first, and batches shrink towards the end, so that workers end together.
    Within a batch a worker opens the next slide while it encodes the last."""
    batches: list[list[str]] = []
    left, room = sum(sizes.values()), -1.0
    for slide in sorted(sizes, key=lambda slide: -sizes[slide]):
        if sizes[slide] > room or len(batches[-1]) == _MAX_BATCH_SLIDES:
            batches.append([])
            room = min(_MAX_BATCH_BYTES, left / (_BATCHES_A_WORKER * workers))
        batches[-1].append(slide)
        left, room = left - sizes[slide], room - sizes[slide]
    return batches


def _missing(find: FindJobs) -> list[Job]:
    """Of several jobs that would write the same entry, only the first is returned."""
    by_key = grouped((job for job in find() if not job.is_cached), lambda job: job.key)
    return [same[0] for same in by_key.values()]


def _needs_of(jobs: Sequence[Job]) -> Requirements:
    return Requirements(
        files=list(dict.fromkeys(file for job in jobs for file in job.needs.files)),
        models=list({id(model): model for job in jobs for model in job.needs.models}.values()),
        code=list({id(spec): spec for job in jobs for spec in job.needs.code}.values()),
    )
