# Machines of your own, reached by ssh. From the repository's root, after `python -m build --wheel`:
#   ray up deploy/launcher/local.yaml
#   ray submit deploy/launcher/local.yaml deploy/submit.py --tmux -- --config campaign/campaign.toml
cluster_name: ulpfuzz
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ulpfuzz
  ssh_private_key: ~/.ssh/id_ed25519

file_mounts:
  ~/campaign: deploy/campaign
  ~/wheels: dist

# The second line replaces a build that has the same version number.
setup_commands:
  - pip install ~/wheels/ulpfuzz-*.whl
  - pip install --force-reinstall --no-deps ~/wheels/ulpfuzz-*.whl

# `ray stop` ends every Ray process on the machine. Leave it out if others run Ray there.
head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_worker_niceness=0 ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379
