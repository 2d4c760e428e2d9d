# A RayJob of four FSDP2 ranks under Ray Train, and two vLLM engines, with one GPU each. It needs KubeRay 1.5 or newer.
# Build the image my-ray with ray[default,train], vLLM, and the weightsync package of the same release as the
# agents' image weightsync:0.1.0.
# The engines' routes have no authentication, so keep port 8000 private.
apiVersion: weightsync.io/v1alpha1
kind: WeightSync
metadata:
  name: rayjob
spec:
  trainer:
    selector: {matchLabels: {weightsync.io/sync: rayjob, role: trainer}}
    strategy: fsdp2
  rollouts:
    - selector: {matchLabels: {weightsync.io/sync: rayjob, role: rollout}}
      minReplicas: 2
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: rayjob
data:
  job.py: |
    import os
    import subprocess

    import ray
    import torch
    import transformers
    import urllib3
    import weightsync
    from ray.train import ScalingConfig
    from ray.train.torch import TorchTrainer
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    MODEL = "Qwen/Qwen3-0.6B"


    @ray.remote(num_gpus=1, resources={"rollout": 1})
    class Engine:
        def start(self):
            self.server = subprocess.Popen(
                ["vllm", "serve", MODEL, '--weight-transfer-config={"backend": "weightsync"}'],
                env=os.environ | {"VLLM_SERVER_DEV_MODE": "1"},
            )
            return f"http://{ray.util.get_node_ip_address()}:8000"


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


    engines = [Engine.remote() for _ in range(2)]
    urls = ray.get([engine.start.remote() for engine in engines])
    ranks = ScalingConfig(num_workers=4, use_gpu=True, resources_per_worker={"trainer": 1})
    TorchTrainer(lambda: train(MODEL, urls), scaling_config=ranks).fit()
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rayjob
spec:
  entrypoint: python /programs/job.py
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"  # The image's
    # No rank runs in the head or in the submitter's pod, so neither has the label.
    headGroupSpec:
      template:
        spec:
          containers:
            - name: ray
              image: my-ray
              resources:
                limits: {cpu: 2, memory: 16Gi}
              volumeMounts:
                - {name: programs, mountPath: /programs}
          volumes:
            - {name: programs, configMap: {name: rayjob}}
    # A group's `resources` keep each actor in a pod of its role. KubeRay adds /dev/shm.
    # Add no readiness gate: the job starts only when every pod is ready.
    workerGroupSpecs:
      - groupName: trainer
        replicas: 2
        resources: {trainer: "2"}
        template:
          metadata:
            labels: {weightsync.io/sync: rayjob, role: trainer}
          spec:
            containers:
              - name: ray
                image: my-ray
                resources:
                  limits: {nvidia.com/gpu: 2, cpu: 8, memory: 32Gi}
      - groupName: rollout
        replicas: 2
        resources: {rollout: "1"}
        template:
          metadata:
            labels: {weightsync.io/sync: rayjob, role: rollout}
          spec:
            containers:
              - name: ray
                image: my-ray
                resources:
                  limits: {nvidia.com/gpu: 1, cpu: 4, memory: 16Gi}
