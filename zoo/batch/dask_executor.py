"""Running cases on a Dask cluster whose workers share a file system with the client."""

import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from zoo.batch.job import CaseOutcome, RunAbortedError, SegmentationJob
from zoo_core.cases import Case
from zoo_core.errors import ZooError

if TYPE_CHECKING:
    from zoo.prediction.model import Model

# A case fails after this many workers died while running it. One death may be unrelated to the
# case, as when the worker's batch job reaches its time limit.
MAX_WORKER_DEATHS = 2
# A worker runs one case at a time: torch uses all its threads, and two cases double the memory.
_CASE_EXECUTOR = ThreadPoolExecutor(1, "case")
# A worker caches the model of the latest run, by run ID.
_model_cache: dict[str, Model] = {}


def run_on_cluster(
    address: str,
    load_model: Callable[[], Model],
    identity: Mapping[str, Any],
    cases: Sequence[Case],
    job: SegmentationJob,
) -> Iterator[CaseOutcome]:
    """Yield the outcome of each case as it completes. The cases of a dead worker are resubmitted.

    Args:
        address: The Dask scheduler's address.
        load_model: Called once on each worker.
        identity: The `Model.identity` that each worker's model must have.
        cases: The cases to segment.
        job: The options of the run.

    Raises:
        ZooError: If Dask is not installed, the scheduler is unreachable, or the cluster fails.
    """
    try:
        from distributed import Client, KilledWorker, as_completed
    except ImportError:
        raise ZooError(
            "--scheduler needs Dask. In glioma-zoo's directory, run: pip install '.[dask]'"
        ) from None
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ZooError(
            f"No Dask scheduler answers at {address} ({error}). Start one, or check the address."
        ) from None
    run = _ClusterRun(f"zoo-{uuid.uuid4().hex}", load_model, identity, job)
    with client:
        index_by_key: dict[str, int] = {}
        attempt_counts = Counter[int]()

        def submit_case(index: int) -> Any:
            attempt_counts[index] += 1
            key = f"{run.id}-{index}-{attempt_counts[index]}"
            index_by_key[key] = index
            return client.submit(_run_on_worker, run, index, cases[index], key=key)

        # Nothing else may reference the futures: Dask recomputes a finished one if its worker dies.
        pending = as_completed(map(submit_case, range(len(cases))), loop=client.loop)
        for future in pending:
            index = index_by_key[future.key]
            try:
                outcome = future.result()
            except ZooError:
                raise
            except Exception as error:
                # Dask attributes a death to every task that the worker held, even queued ones.
                # More deaths than all the cases could cause mean that the cluster is at fault.
                may_retry = attempt_counts[index] <= MAX_WORKER_DEATHS * len(cases)
                if isinstance(error, KilledWorker) and may_retry:
                    pending.add(submit_case(index))
                    continue
                cause = " ".join(f"{type(error).__name__}: {error}".split())
                raise RunAbortedError(
                    f"The cluster failed ({cause}). Run the same command to resume."
                ) from None
            future.release()
            yield outcome
        client.set_metadata(run.id, {})


@dataclass(frozen=True)
class _ClusterRun:
    """The state that all tasks of one run share."""

    id: str
    load_model: Callable[[], Model]
    identity: Mapping[str, Any]
    job: SegmentationJob

    def get_model(self) -> Model:
        """Return this worker's cached model, after checking that it is the client's."""
        if self.id not in _model_cache:
            _model_cache.clear()
            _model_cache[self.id] = self.load_model()
        model = _model_cache[self.id]
        if model.identity != self.identity:
            raise RunAbortedError(
                f"A worker has {model.identity}, but this machine has {dict(self.identity)}. "
                "Install the same models everywhere."
            )
        return model


def _run_on_worker(run: _ClusterRun, index: int, case: Case) -> CaseOutcome:
    from distributed import get_client, get_worker

    arguments = (get_client(), get_worker().address, run, index, case)
    return _CASE_EXECUTOR.submit(_attempt_case, *arguments).result()


def _attempt_case(
    client: Any, worker_address: str, run: _ClusterRun, index: int, case: Case
) -> CaseOutcome:
    job = run.job
    if not job.output_directory.is_dir():
        raise RunAbortedError(
            f"A worker cannot access {job.output_directory}. Use a shared file system."
        )
    # The scheduler outlives the workers, so it stores the number of unfinished attempts.
    metadata_key = [run.id, str(index)]
    death_count = client.get_metadata(metadata_key, 0)
    if death_count >= MAX_WORKER_DEATHS:
        worker = client.scheduler_info(n_workers=-1)["workers"][worker_address]
        return job.make_failure_outcome(case, _make_worker_death_error(worker["memory_limit"]))
    client.set_metadata(metadata_key, death_count + 1)
    # Dask starts a worker with OMP_NUM_THREADS=1, unless the user has set that variable.
    thread_count = client.nthreads([worker_address])[worker_address]
    if thread_count > 1:
        import torch

        torch.set_num_threads(thread_count)
    outcome = job.run_case(run.get_model(), case)
    client.set_metadata(metadata_key, 0)
    return outcome


def _make_worker_death_error(memory_limit: int | None) -> ZooError:
    current = f" (this one has {memory_limit / 1e9:.1f} GB)" if memory_limit else ""
    return ZooError(
        f"{MAX_WORKER_DEATHS} workers died while they ran it. Give each worker more "
        f"memory{current}, as with `dask worker --memory-limit 4GB`."
    )
