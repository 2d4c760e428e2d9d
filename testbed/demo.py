"""Installs the chart on a two-node testbed, runs the disaggregated example, and shows its versions."""

import argparse
import os
import signal
import sys
import textwrap

from testbed.cluster import Cluster
from testbed.errors import Error
from testbed.release import CHART, NAMESPACE, RELEASE
from testbed.servers import MUTATING_POLICIES
from testbed.tools import PREFIX, ROOT
from testbed.waiting import until

EXAMPLE = "disaggregated"
VERSIONS_SHOWN = 4


def show(cluster: Cluster, command: str) -> None:
    print(f"\n$ {command}", flush=True)
    program, *arguments = command.split()
    print((cluster.helm if program == "helm" else cluster.kubectl)(*arguments).rstrip(), flush=True)


def install(cluster: Cluster) -> None:
    show(cluster, f"helm install {RELEASE} {CHART.relative_to(ROOT)} -n {NAMESPACE} --create-namespace")
    cluster.wait_for_release()
    show(cluster, "kubectl label namespace default pod-security.kubernetes.io/enforce=restricted")
    show(cluster, f"kubectl apply -f examples/{EXAMPLE}.yaml")
    show(cluster, f"kubectl wait --for=condition=Ready weightsync/{EXAMPLE} --timeout=3m")
    show(cluster, "kubectl get pods --all-namespaces -o wide")


def follow(cluster: Cluster) -> None:
    shown = 0

    def newer() -> int | None:
        version: int = cluster.api.get("WeightSync", EXAMPLE)["status"].get("version", 0)
        return version if version > shown else None

    for _ in range(VERSIONS_SHOWN):
        shown = until(newer, f"a version after {shown}")
        show(cluster, "kubectl get weightsync")
    engine = cluster.kubelet.pods("default", {"role": "rollout"})[0]
    print(f"\nThe log of {engine.name} ends:")
    print(textwrap.indent("\n".join(engine.logs().splitlines()[-5:]), "  "), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m testbed.demo", description=__doc__)
    parser.add_argument("--keep", action="store_true", help="keep the cluster up until Ctrl-C")
    keep = parser.parse_args().keep
    # The commands shown are the ones run, and their paths are relative.
    os.chdir(ROOT)
    print("Starting a real control plane on loopback. A kubelet double runs pods as processes.", flush=True)
    with Cluster(nodes=2, flags=MUTATING_POLICIES) as cluster:
        try:
            install(cluster)
            follow(cluster)
        except (Error, TimeoutError):
            print(cluster.kubelet.logs(tail=10), file=sys.stderr)
            raise
        if keep:
            print("\nThe cluster is up until Ctrl-C. In another shell:")
            print(f"  export KUBECONFIG={cluster.kubeconfig} PATH={PREFIX / 'bin'}:$PATH")
            print(f"`kubectl logs` needs a kubelet; the logs are {cluster.folder}/pods/*/*.log", flush=True)
            signal.pause()
        show(cluster, f"kubectl delete -f examples/{EXAMPLE}.yaml")
        show(cluster, f"helm uninstall {RELEASE} -n {NAMESPACE}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (Error, TimeoutError) as error:
        sys.exit(str(error))
