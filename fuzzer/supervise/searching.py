"""The requests that need Hypothesis. They are apart so that a replay does not import it."""

from fuzzer.generate.draw import hypothesis_files_elsewhere
from fuzzer.model.work import Batch, Settings
from fuzzer.search.host import Host
from fuzzer.search.loop import Search
from fuzzer.search.walk import Walk
from fuzzer.supervise.messages import FollowUp
from fuzzer.sweep.loop import Sweep


@hypothesis_files_elsewhere()
def search(request: Batch | FollowUp, settings: Settings, host: Host) -> None:
    batch = request if isinstance(request, Batch) else request.batch
    work = (Sweep if batch.span else Walk if batch.progress else Search)(batch, settings, host)
    if isinstance(request, Batch):
        work.run()
    else:
        death = request.death
        work.follow_up(request.recipe, death.kind, death.detail, request.doubtful)
