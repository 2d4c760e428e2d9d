# A LeaderWorkerSet of two vLLM replicas, each of two pods with two GPUs, and an FSDP2 trainer Job with two GPUs.
# Build the images my-trainer, with torch, transformers and urllib3 2, and my-vllm, with vLLM. Both also need the
# weightsync package, of the same release as the agents' image weightsync:0.1.0.
# The engines' routes have no authentication, so keep port 8000 private.
apiVersion: weightsync.io/v1alpha1
kind: WeightSync
metadata:
  name: leaderworkerset
spec:
  trainer:
    selector: {matchLabels: {weightsync.io/sync: leaderworkerset, role: trainer}}
    strategy: fsdp2
  rollouts:
    - selector: {matchLabels: {weightsync.io/sync: leaderworkerset, role: rollout}}
      minReplicas: 2
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: leaderworkerset
data:
  trainer.py: |
    import os
    import sys

    import torch
    import transformers
    import urllib3
    import weightsync
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard


    def train(name, urls):
        for url in urls:  # Engines take minutes to start.
            urllib3.request("GET", f"{url}/health", retries=urllib3.Retry(200, backoff_factor=1, backoff_max=10))
        device = "cuda" if torch.cuda.is_available() else "cpu"
        mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for module in *model.model.layers, model:
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        completions = f"{urls[mesh.get_rank() % len(urls)]}/v1/completions"
        request = {"prompt": "A story:", "n": 8, "max_tokens": 32, "ignore_eos": True, "return_token_ids": True}

        with weightsync.Publisher(model) as publisher:
            driver = weightsync.Driver(publisher, [weightsync.VLLMServer(url) for url in urls])
            for step in range(10):  # REINFORCE, with a reward for not repeating a token.
                samples = urllib3.request("POST", completions, json=request, timeout=600).json()["choices"]
                tokens = torch.tensor([s["prompt_token_ids"] + s["token_ids"] for s in samples], device=device)
                rewards = torch.tensor([len(set(s["token_ids"])) / 32 for s in samples], device=device)
                logits = model(tokens[:, :-1]).logits[:, -32:]
                logprobs = logits.log_softmax(-1).gather(-1, tokens[:, -32:, None]).sum((1, 2))
                ((rewards.mean() - rewards) * logprobs).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                delivery = driver.sync(step)
                print(f"version={delivery.published.version} reward={rewards.mean():.3f}", flush=True)


    train(sys.argv[1], sys.argv[2:])
    torch.distributed.destroy_process_group()
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: rollout
spec:
  replicas: 2
  leaderWorkerTemplate:
    size: 2
    # Each pod is a pipeline stage. Its ranks take their shards from their own node's agent, so all have the labels.
    leaderTemplate:
      metadata: &metadata
        labels: {weightsync.io/sync: leaderworkerset, role: rollout}
      spec:
        containers:
          - name: vllm
            image: my-vllm
            command: &vllm
              - vllm
              - serve
              - Qwen/Qwen3-0.6B
              - '--weight-transfer-config={"backend": "weightsync"}'
              - --tensor-parallel-size=2
              - --pipeline-parallel-size=$(LWS_GROUP_SIZE)
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
            env:
              - {name: VLLM_SERVER_DEV_MODE, value: "1"}
            readinessProbe:
              httpGet: {path: /health, port: 8000}
            resources: &resources
              limits: {nvidia.com/gpu: 2, memory: 32Gi}
            volumeMounts: &mounts
              - {name: shm, mountPath: /dev/shm}
        volumes: &volumes
          - {name: shm, emptyDir: {medium: Memory}}
    workerTemplate:
      metadata: *metadata
      spec:
        containers:
          - name: vllm
            image: my-vllm
            command: *vllm
            args: [--headless]
            resources: *resources
            volumeMounts: *mounts
        volumes: *volumes
---
apiVersion: batch/v1
kind: Job
metadata:
  name: leaderworkerset-trainer
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {weightsync.io/sync: leaderworkerset, role: trainer}
    spec:
      restartPolicy: Never
      containers:
        - name: trainer
          image: my-trainer
          command:
            - torchrun
            - --standalone
            - --nproc-per-node=gpu
            - /programs/trainer.py
            - Qwen/Qwen3-0.6B
            # Each replica's leader, as <LeaderWorkerSet>-<replica>.<LeaderWorkerSet>. A load balancer would not do.
            - http://rollout-0.rollout:8000
            - http://rollout-1.rollout:8000
          resources:
            limits: {nvidia.com/gpu: 2, memory: 32Gi}
          volumeMounts:
            - {name: programs, mountPath: /programs}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: programs, configMap: {name: leaderworkerset}}
        - {name: shm, emptyDir: {medium: Memory}}
