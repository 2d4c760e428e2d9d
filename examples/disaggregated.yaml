# A trainer on one node, and two bf16 engines on another.
apiVersion: weightsync.io/v1alpha1
kind: WeightSync
metadata:
  name: disaggregated
spec:
  trainer:
    selector: {matchLabels: {job: disaggregated, role: trainer}}
  rollouts:
    - name: default
      selector: {matchLabels: {job: disaggregated, role: rollout}}
      minReplicas: 2
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: disaggregated
data:
  task.py: |
    import torch

    torch.manual_seed(0)
    INPUTS = torch.linspace(-3, 3, 256).unsqueeze(1)


    def build(dtype):
        layers = [torch.nn.Linear(1, 512), torch.nn.Tanh(), torch.nn.Linear(512, 512), torch.nn.Linear(512, 1)]
        return torch.nn.Sequential(*layers).to(dtype)


    def loss(model):
        return (model(INPUTS.to(model[0].weight.dtype)) - INPUTS.sin()).square().mean()
  trainer.py: |
    import time

    import task
    import torch
    import weightsync

    model = task.build(torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    with weightsync.Publisher(model) as publisher:
        for step in range(3600):
            optimizer.zero_grad()
            task.loss(model).backward()
            optimizer.step()
            try:
                report = publisher.publish(step)
                print(f"version={report.version} loss={task.loss(model):.5f}")
            except (weightsync.Unavailable, weightsync.Timeout) as error:
                print(error)  # An agent may be restarting. The next call joins again.
            time.sleep(0.5)
  engine.py: |
    import time

    import task
    import torch
    import weightsync

    model = task.build(torch.bfloat16).requires_grad_(False)
    version = 0
    with weightsync.Subscriber(model) as subscriber:
        while True:
            try:
                report = subscriber.update(min_version=version + 1)
            except (weightsync.Unavailable, weightsync.Timeout) as error:
                print(error)  # The model must not be used until an update has returned.
                time.sleep(1)
                continue
            version = report.version
            loss = task.loss(model)
            print(f"version={version} loss={loss:.5f} bytes={report.wire_bytes} verified={report.verified}")
---
apiVersion: batch/v1
kind: Job
metadata:
  name: disaggregated-trainer
spec:
  template:
    metadata:
      labels: {job: disaggregated, role: trainer}
    spec:
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 2
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: weightsync-examples:0.1.0
          command: [python, -u, /programs/trainer.py]
          env:
            - {name: WEIGHTSYNC_SYNC, value: disaggregated}
            - {name: OMP_NUM_THREADS, value: "1"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: programs, mountPath: /programs}
            - {name: socket, mountPath: /run/weightsync, readOnly: true}
            - {name: token, mountPath: /var/run/secrets/weightsync.io, readOnly: true}
      volumes:
        - name: programs
          configMap: {name: disaggregated}
        - name: socket
          persistentVolumeClaim: {claimName: weightsync-socket, readOnly: true}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {audience: weightsync, path: token}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: disaggregated-rollout
spec:
  replicas: 2
  selector:
    matchLabels: {job: disaggregated, role: rollout}
  template:
    metadata:
      labels: {job: disaggregated, role: rollout}
    spec:
      readinessGates:
        - conditionType: weightsync.io/current
      # Only so that two nodes are enough to keep the sides apart. WeightSync takes any placement.
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector: {matchLabels: {job: disaggregated, role: rollout}}
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector: {matchLabels: {job: disaggregated, role: trainer}}
      terminationGracePeriodSeconds: 2
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: engine
          image: weightsync-examples:0.1.0
          command: [python, -u, /programs/engine.py]
          env:
            - {name: WEIGHTSYNC_SYNC, value: disaggregated}
            - {name: OMP_NUM_THREADS, value: "1"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: programs, mountPath: /programs}
            - {name: socket, mountPath: /run/weightsync, readOnly: true}
            - {name: token, mountPath: /var/run/secrets/weightsync.io, readOnly: true}
      volumes:
        - name: programs
          configMap: {name: disaggregated}
        - name: socket
          persistentVolumeClaim: {claimName: weightsync-socket, readOnly: true}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {audience: weightsync, path: token}
