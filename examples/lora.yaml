# A PEFT trainer and engine that sync only the adapter. Each loads the frozen base itself,
# and an engine is sent the base only if its own differs.
apiVersion: weightsync.io/v1alpha1
kind: WeightSync
metadata:
  name: lora
spec:
  trainer:
    selector: {matchLabels: {job: lora, role: trainer}}
  rollouts:
    - name: default
      selector: {matchLabels: {job: lora, role: rollout}}
      minReplicas: 1
  lora:
    mode: Adapter
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: lora
data:
  task.py: |
    import peft
    import torch
    import transformers

    TOKENS = torch.arange(64).view(2, 32)


    def build():
        # The seed stands for a checkpoint that both sides load.
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=64, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4
        )
        adapter = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
        return peft.get_peft_model(transformers.LlamaForCausalLM(config), adapter)


    def loss(model):
        return model(input_ids=TOKENS, labels=TOKENS).loss
  trainer.py: |
    import time

    import task
    import torch
    import weightsync

    model = task.build()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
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
    import weightsync

    model = task.build().requires_grad_(False)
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
  name: lora-trainer
spec:
  template:
    metadata:
      labels: {job: lora, role: trainer}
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
            - {name: WEIGHTSYNC_SYNC, value: lora}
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
          configMap: {name: lora}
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
  name: lora-rollout
spec:
  replicas: 1
  selector:
    matchLabels: {job: lora, role: rollout}
  template:
    metadata:
      labels: {job: lora, role: rollout}
    spec:
      readinessGates:
        - conditionType: weightsync.io/current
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
            - {name: WEIGHTSYNC_SYNC, value: lora}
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
          configMap: {name: lora}
        - name: socket
          persistentVolumeClaim: {claimName: weightsync-socket, readOnly: true}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {audience: weightsync, path: token}
