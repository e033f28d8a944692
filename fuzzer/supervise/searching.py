"""The requests that need Hypothesis. They are apart so that a replay does not import it."""

import os
import tempfile
from pathlib import Path

from hypothesis.configuration import set_hypothesis_home_dir

from fuzzer.model.work import Batch, Settings
from fuzzer.search.host import Host
from fuzzer.search.loop import Search
from fuzzer.supervise.messages import FollowUp

# By default it would litter the user's working folder.
set_hypothesis_home_dir(Path(tempfile.gettempdir(), f"ulpfuzz-hypothesis-{os.getuid()}"))


def search(request: Batch | FollowUp, settings: Settings, host: Host) -> None:
    if isinstance(request, Batch):
        Search(request, settings, host).run()
    else:
        death = request.death
        Search(request.batch, settings, host).follow_up(request.recipe, death.kind, death.detail)
