# A whole configuration for a Prometheus that runs in the cluster without the operator. To add to your own, take the jobs.
rule_files:
  - helm/local-volume-provisioner/files/alerts.yaml
scrape_configs:
  - job_name: local-volumes
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - role: pod
            label: app.kubernetes.io/part-of=local-volume-provisioner
    relabel_configs:
      - action: keep
        source_labels: [__meta_kubernetes_pod_annotation_prometheus_io_scrape, __meta_kubernetes_pod_container_port_name]
        regex: true;metrics
      - source_labels: [__address__, __meta_kubernetes_pod_annotation_prometheus_io_port]
        regex: (.+):\d+;(\d+)
        replacement: $1:$2
        target_label: __address__
      - source_labels: [__meta_kubernetes_pod_annotation_prometheus_io_path]
        regex: (.+)
        target_label: __metrics_path__
      # The alerts and the dashboard group by these.
      - action: labelmap
        regex: __meta_kubernetes_pod_label_(app_kubernetes_io_.+)
      - source_labels: [__meta_kubernetes_namespace]
        target_label: namespace
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: pod
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: node
  # How full each mounted volume is. Leave this job out if you scrape the kubelets already. It needs "list" and "watch" on
  # nodes, and "get" on nodes/metrics. If your kubelets sign their own certificates, set tls_config to trust those.
  - job_name: local-volumes-kubelet
    scheme: https
    authorization:
      credentials_file: /var/run/secrets/kubernetes.io/serviceaccount/token
    tls_config:
      ca_file: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
    kubernetes_sd_configs:
      - role: node
    metric_relabel_configs:
      - action: keep
        source_labels: [__name__]
        regex: kubelet_volume_stats_.+
