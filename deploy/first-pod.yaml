# A claim on the README's class, and a pod that writes to it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: data
spec:
  storageClassName: local-nvme
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: writer
spec:
  containers:
    - name: writer
      image: busybox
      command: [sh, -c, "date >>/data/hello; exec sleep 3600"]
      volumeMounts:
        - {name: data, mountPath: /data}
  terminationGracePeriodSeconds: 1
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: data}
