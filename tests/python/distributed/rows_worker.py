"""The ranks' side of the tests that need four of them."""

from distributed import calls_scenarios, replicas_scenarios, shards_scenarios, training_worker
from distributed.launching import serve

SCENARIOS = {
    "resharded": training_worker.resharded,
    **{
        function.__name__: function
        for module in (shards_scenarios, replicas_scenarios, calls_scenarios)
        for function in module.SCENARIOS
    },
}

if __name__ == "__main__":
    serve(SCENARIOS)
