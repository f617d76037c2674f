# A whole configuration for a Prometheus that runs in the cluster without the operator. To add to your own, take the job.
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
