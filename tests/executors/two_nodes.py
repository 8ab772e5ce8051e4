"""A real Ray cluster on loopback, in a process of its own: a head with two GPUs, and a node."""

import os
from pathlib import Path


def main(channel):
    os.chdir(Path.home())
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ["RAY_TMPDIR"] = str(Path.home())
    from ray.cluster_utils import Cluster

    shared = {"node_ip_address": "127.0.0.1", "num_cpus": 2}
    head = shared | {"num_gpus": 2, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    os.environ["NODE"] = "mortal"
    node = cluster.add_node(**shared | {"num_cpus": 1})
    channel.send(cluster.address)
    channel.recv()
    cluster.remove_node(node, allow_graceful=False)
    channel.send("killed")
    channel.recv()
