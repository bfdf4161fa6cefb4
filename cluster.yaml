# Machines that you reach by SSH. Fill in the addresses and the user, and see docs/clusters.md.
# They need Debian or Ubuntu with any Python 3, rsync, and sudo without a password.
cluster_name: arborl

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESS]

auth:
  ssh_user: ubuntu
  # ssh_private_key: ~/.ssh/id_ed25519

file_mounts:
  ~/arborl: .
  ~/.ray/auth_token: ~/.ray/auth_token
rsync_filter: [.gitignore]
rsync_exclude: [.git]

setup_commands:
  - ~/arborl/scripts/set-up-node

# Workers start only under Ray's first autoscaler. The dashboard stays on loopback: `ray dashboard` forwards it.
head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --metrics-export-port=8080
    --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
