# A small head, a GPU node, and sandbox nodes that come when a campaign sets `sandbox.nodes`, and go when it ends.
# Run `ray up` from the top of the repository, and keep the run in s3://. This file has never been tried on AWS.
cluster_name: arborl
max_workers: 17
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    node_config: &machine
      InstanceType: m7i.4xlarge
      ImageId: YOUR_IMAGE # the same for all: Ubuntu with Docker and NVIDIA's driver
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 500}}]
      IamInstanceProfile: {Name: YOUR_PROFILE} # it must be able to use the run's bucket, and on the head to start nodes
    resources: {}
  gpus:
    node_config: {<<: *machine, InstanceType: p5.48xlarge}
    resources: {}
    min_workers: 1
    max_workers: 1
  sandboxes:
    node_config: {<<: *machine, InstanceType: m7i.16xlarge, InstanceMarketOptions: {MarketType: spot}}
    resources: {sandbox: 1}
    min_workers: 0
    max_workers: 16

file_mounts:
  ~/arborl: .
  ~/.ray/auth_token: ~/.ray/auth_token
rsync_filter: [.gitignore]
rsync_exclude: [.git]

setup_commands:
  - ~/arborl/scripts/set-up-node
head_setup_commands:
  - pip install -q boto3
head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --metrics-export-port=8080 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
