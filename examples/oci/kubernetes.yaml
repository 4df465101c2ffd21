apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: casemate
handler: casemate
# For the guest's kernel, and the VMM, the broker and the file servers. Add a 25th of your largest pod's memory.
overhead:
  podFixed: { memory: 1Gi, cpu: 250m }
---
apiVersion: v1
kind: Pod
metadata:
  name: train
  annotations:
    io.casemate.policy: python
spec:
  runtimeClassName: casemate
  restartPolicy: Never
  containers:
    - name: train
      image: pytorch/pytorch
      command: [python, -c, "import torch; print(torch.cuda.get_device_name())"]
      resources:
        limits:
          cpu: 8
          memory: 16Gi
          # The name that your device plugin gives to GPUs that are bound to vfio-pci.
          nvidia.com/pgpu: 1
