"""The requests that need Hypothesis. They are apart so that a replay does not import it."""

from fuzzer.generate.draw import hypothesis_files_elsewhere
from fuzzer.model.work import Batch, Settings
from fuzzer.search.host import Host
from fuzzer.search.loop import Search
from fuzzer.supervise.messages import FollowUp


@hypothesis_files_elsewhere()
def search(request: Batch | FollowUp, settings: Settings, host: Host) -> None:
    if isinstance(request, Batch):
        Search(request, settings, host).run()
    else:
        death = request.death
        search = Search(request.batch, settings, host)
        search.follow_up(request.recipe, death.kind, death.detail, request.doubtful)
