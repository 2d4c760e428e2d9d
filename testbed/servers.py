"""The command lines of the control plane's programs, and the files that they read."""

import json
from ipaddress import ip_address
from pathlib import Path

from testbed.sandbox import run

SERVICES = "10.96.0.0/24"
API_SERVICE = "10.96.0.1"
# For the API server. From 1.36 it needs neither.
MUTATING_POLICIES = (
    "--feature-gates=MutatingAdmissionPolicy=true",
    "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
)
CONTROLLERS = (
    "clusterrole-aggregation-controller",
    "daemonset-controller",
    "deployment-controller",
    "garbage-collector-controller",
    "job-controller",
    "namespace-controller",
    "persistentvolume-binder-controller",
    "persistentvolume-protection-controller",
    "persistentvolumeclaim-protection-controller",
    "replicaset-controller",
    "resourcequota-controller",
    "root-ca-certificate-publisher-controller",
    "serviceaccount-controller",
)


def etcd(folder: Path, client_url: str, peer_url: str) -> list[str]:
    return [
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={client_url}",
        f"--advertise-client-urls={client_url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
        "--heartbeat-interval=20",
        "--election-timeout=100",
        "--unsafe-no-fsync",
    ]


def api_server(folder: Path, host: str, port: int, etcd_url: str, tls: Path, admin_token: str) -> list[str]:
    tokens, key = folder / "tokens.csv", folder / "service-accounts.key"
    tokens.write_text(f"{admin_token},admin,admin,system:masters\n")
    run(["openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", key])
    return [
        f"--etcd-servers={etcd_url}",
        f"--bind-address={host}",
        f"--advertise-address={host}",
        f"--secure-port={port}",
        f"--tls-cert-file={tls / 'tls.crt'}",
        f"--tls-private-key-file={tls / 'tls.key'}",
        f"--token-auth-file={tokens}",
        "--authorization-mode=RBAC",
        "--service-account-issuer=weightsync-testbed",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        f"--service-cluster-ip-range={SERVICES}",
        # A Service's endpoint cannot be a loopback address.
        f"--endpoint-reconciler-type={'none' if ip_address(host).is_loopback else 'lease'}",
        "--kubelet-preferred-address-types=InternalIP",
        "--allow-privileged",
    ]


def audit(log: Path) -> list[str]:
    """Logs every request but the administrator's, which include the controllers' and the kubelet double's."""
    policy = log.with_suffix(".policy")
    rules = [{"level": "None", "userGroups": ["system:masters"]}, {"level": "Metadata"}]
    body = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"]}
    policy.write_text(json.dumps({**body, "rules": rules}))
    return [f"--audit-policy-file={policy}", f"--audit-log-path={log}", "--audit-log-maxsize=0"]


def scheduler(kubeconfig: Path) -> list[str]:
    return [f"--kubeconfig={kubeconfig}", "--secure-port=0", "--leader-elect=false"]


def controller_manager(kubeconfig: Path, authority: Path, real_nodes: bool) -> list[str]:
    controllers = [*CONTROLLERS, "node-lifecycle-controller"] if real_nodes else CONTROLLERS
    return [
        *scheduler(kubeconfig),
        f"--controllers={','.join(controllers)}",
        # An emulated kubelet can be slow to report.
        "--node-monitor-grace-period=10m",
        f"--root-ca-file={authority}",
        "--kube-api-qps=200",
        "--kube-api-burst=400",
        "--pvclaimbinder-sync-period=1s",
        # The default is a folder under /usr, which it would create.
        f"--flex-volume-plugin-dir={kubeconfig.parent / 'volume-plugins'}",
    ]


def write_kubeconfig(path: Path, url: str, authority: Path, token: str) -> None:
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [
            {"name": "testbed", "cluster": {"server": url, "certificate-authority": str(authority)}}
        ],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "testbed", "context": {"cluster": "testbed", "user": "admin"}}],
        "current-context": "testbed",
    }
    path.touch(0o600)
    path.write_text(json.dumps(config))
