# accelerate launch --config_file launch/accelerate/one-gpu.yaml -m dualtrain train RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
gpu_ids: "0"  # Or --gpu_ids. With all GPUs in sight, dualtrain would use them all.
mixed_precision: "no"  # The recipe's hardware.precision decides.
