"""The ranks' side of the tests that need four of them."""

from cluster import serve

from distributed import (
    calls_scenarios,
    capture_scenarios,
    replicas_scenarios,
    shards_scenarios,
    training_worker,
)

SCENARIOS = {
    "resharded": training_worker.resharded,
    **{
        function.__name__: function
        for module in (shards_scenarios, replicas_scenarios, capture_scenarios, calls_scenarios)
        for function in module.SCENARIOS
    },
}

if __name__ == "__main__":
    serve(SCENARIOS)
