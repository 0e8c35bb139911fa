"""torchrun, with TORCH_ELASTIC_SHUTDOWN_TIMEOUT on every version of torch that we support.

After a signal, torch 2.11 kills its ranks in 30 seconds: too soon for a step and a large save.
"""

import os
import signal
from typing import Any

from torch.distributed import run
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.launcher import api


class _AgentWithShutdownTimeout(LocalElasticAgent):
    def _shutdown(self, death_sig: signal.Signals | None = None, *_: Any) -> None:
        # `death_sig` is set when the agent forwards a signal, but not when it restarts its ranks.
        if death_sig is not None and self._pcontext is not None:
            seconds = int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30))
            self._pcontext.close(death_sig, seconds)
        super()._shutdown()


if __name__ == "__main__":
    if not hasattr(api.LaunchConfig, "shutdown_timeout"):
        vars(api)["LocalElasticAgent"] = _AgentWithShutdownTimeout
    run.main()
