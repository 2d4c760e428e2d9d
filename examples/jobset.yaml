# A JobSet of two FSDP2 trainer pods with two GPUs each, and two vLLM engines with one each.
# Build the images my-trainer, with torch, transformers and urllib3 2, and my-vllm, with vLLM. Both also need the
# weightsync package, of the same release as the agents' image weightsync:0.1.0.
# The engines' routes have no authentication, so keep port 8000 private.
apiVersion: weightsync.io/v1alpha1
kind: WeightSync
metadata:
  name: jobset
spec:
  trainer:
    selector: {matchLabels: {weightsync.io/sync: jobset, role: trainer}}
    strategy: fsdp2
  rollouts:
    - selector: {matchLabels: {weightsync.io/sync: jobset, role: rollout}}
      minReplicas: 2
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: jobset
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
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: jobset
spec:
  # The engines never exit by themselves. They are deleted when the trainer has finished.
  successPolicy: {operator: All, targetReplicatedJobs: [trainer]}
  # A pod's address is <JobSet>-<replicated job>-<job index>-<pod index>.<JobSet>, even before it is ready.
  replicatedJobs:
    - name: trainer
      template:
        spec:
          completionMode: Indexed
          completions: 2
          parallelism: 2
          backoffLimit: 0
          template:
            metadata:
              labels: {weightsync.io/sync: jobset, role: trainer}
            spec:
              restartPolicy: Never
              containers:
                - name: trainer
                  image: my-trainer
                  command:
                    - torchrun
                    - --nnodes=2
                    - --nproc-per-node=gpu
                    - --node-rank=$(JOB_COMPLETION_INDEX)
                    - --master-addr=jobset-trainer-0-0.jobset
                    - /programs/trainer.py
                    - Qwen/Qwen3-0.6B
                    - http://jobset-rollout-0-0.jobset:8000
                    - http://jobset-rollout-1-0.jobset:8000
                  resources:
                    limits: {nvidia.com/gpu: 2, memory: 32Gi}
                  volumeMounts:
                    - {name: programs, mountPath: /programs}
                    - {name: shm, mountPath: /dev/shm}
              volumes:
                - {name: programs, configMap: {name: jobset}}
                - {name: shm, emptyDir: {medium: Memory}}
    - name: rollout
      replicas: 2
      template:
        spec:
          completionMode: Indexed
          completions: 1
          parallelism: 1
          template:
            metadata:
              labels: {weightsync.io/sync: jobset, role: rollout}
            spec:
              restartPolicy: OnFailure
              containers:
                - name: vllm
                  image: my-vllm
                  command: [vllm, serve, Qwen/Qwen3-0.6B, '--weight-transfer-config={"backend": "weightsync"}']
                  env:
                    - {name: VLLM_SERVER_DEV_MODE, value: "1"}
                  resources:
                    limits: {nvidia.com/gpu: 1, memory: 16Gi}
                  volumeMounts:
                    - {name: shm, mountPath: /dev/shm}
              volumes:
                - {name: shm, emptyDir: {medium: Memory}}
