# One process takes turns as trainer and engine. Both selectors match its pod, so it may take both roles.
apiVersion: weightsync.io/v1alpha1
kind: WeightSync
metadata:
  name: colocated
spec:
  trainer:
    selector: {matchLabels: {job: colocated}}
  rollouts:
    - name: default
      selector: {matchLabels: {job: colocated}}
  transfer:
    # The node keeps one host copy, which is both the trainer's snapshot and the offloaded engine's base.
    mode: Delta
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: colocated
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
  worker.py: |
    import time

    import task
    import torch
    import weightsync

    model = task.build(torch.float32)
    engine = task.build(torch.bfloat16).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)


    def release():
        for weight in engine.parameters():
            weight.untyped_storage().resize_(0)


    def wake():
        for weight in engine.parameters():
            if not weight.untyped_storage().nbytes():
                weight.untyped_storage().resize_(weight.nbytes)


    with weightsync.Publisher(model) as publisher, weightsync.Subscriber(engine) as subscriber:
        for step in range(3600):
            optimizer.zero_grad()
            task.loss(model).backward()
            optimizer.step()
            try:
                version = publisher.publish(step).version
                print(f"version={version} loss={task.loss(model):.5f}")
                wake()  # The memory is back, and update() fills it.
                report = subscriber.update(min_version=version)
                loss = task.loss(engine)
                print(f"version={version} loss={loss:.5f} bytes={report.wire_bytes} verified={report.verified}")
                subscriber.offload()
                release()  # The trainer has the memory to itself.
            except (weightsync.Unavailable, weightsync.Timeout) as error:
                print(error)  # An agent may be restarting. The next calls join again.
            time.sleep(0.5)
---
apiVersion: batch/v1
kind: Job
metadata:
  name: colocated
spec:
  template:
    metadata:
      labels: {job: colocated}
    spec:
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 2
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: weightsync-examples:0.1.0
          command: [python, -u, /programs/worker.py]
          env:
            - {name: WEIGHTSYNC_SYNC, value: colocated}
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
          configMap: {name: colocated}
        - name: socket
          persistentVolumeClaim: {claimName: weightsync-socket, readOnly: true}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {audience: weightsync, path: token}
