"""Batch inference on a Ray cluster: compile once, and send the layer to every worker.

pip install ray
python examples/ray_batch.py [--address auto] [--cpus-each 4]
"""

import argparse
import time

import numpy as np
import ray
from ray.util import ActorPool

import gemmc
from gemmc import ops

WIDTH, HIDDEN, ROWS, BATCHES = 576, 1536, 128, 16


@ray.remote
class Worker:
    def __init__(self, layer):
        self.layer = layer  # unpickling has packed and compiled it for this worker's CPU

    def threads(self):
        return next(line.strip() for line in self.layer.explain().splitlines() if "at most" in line)

    def predict(self, batch):
        return self.layer(batch)


def swiglu(rng):
    def weights(n, k):
        return gemmc.quantize_weight(rng.standard_normal((n, k), np.float32) * k**-0.5, 8)

    graph = gemmc.Graph()
    x = graph.input("x", ("M", WIDTH))
    hidden = ops.silu(ops.linear(x, weights(HIDDEN, WIDTH))) * ops.linear(x, weights(HIDDEN, WIDTH))
    graph.output(ops.linear(hidden, weights(WIDTH, HIDDEN)))
    return graph


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="local", help="of a running cluster (default: start one here)")
    parser.add_argument("--cpus-each", type=int, default=1, help="for each worker (default: 1)")
    arguments = parser.parse_args()
    ray.init(arguments.address, include_dashboard=False)
    available = int(ray.cluster_resources()["CPU"])
    if not 1 <= arguments.cpus_each <= available:
        parser.error(f"--cpus-each must be from 1 to the cluster's {available}")

    rng = np.random.default_rng(0)
    graph = swiglu(rng)
    layer = ray.put(gemmc.compile(graph))  # with `threads` unset, each process that loads it takes its own default
    # Ray reserves CPUs but does not confine a worker to them, so tell gemmc how many are its own.
    environment = {"env_vars": {"GEMMC_NUM_THREADS": str(arguments.cpus_each)}}
    sized = Worker.options(num_cpus=arguments.cpus_each, runtime_env=environment)
    counts = (int(node["Resources"].get("CPU", 0)) // arguments.cpus_each for node in ray.nodes() if node["Alive"])
    workers = [sized.remote(layer) for _ in range(min(sum(counts), BATCHES))]
    for number, threads in enumerate(ray.get([worker.threads.remote() for worker in workers])):
        print(f"worker {number}: {' '.join(threads.split())}")

    batches = rng.standard_normal((BATCHES, ROWS, WIDTH), np.float32)
    start = time.perf_counter()
    results = list(ActorPool(workers).map(lambda worker, batch: worker.predict.remote(batch), list(batches)))
    seconds = time.perf_counter() - start
    error = max(np.abs(y - gemmc.reference(graph, x)).max() for x, y in zip(batches, results, strict=True))
    print(f"{BATCHES * ROWS / seconds:.0f} rows a second, at most {error:.1e} from the reference")
    ray.shutdown()


if __name__ == "__main__":
    main()
