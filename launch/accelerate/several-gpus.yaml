# accelerate launch --config_file launch/accelerate/several-gpus.yaml --num_processes GPUS -m dualtrain train RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
gpu_ids: all
mixed_precision: "no"  # The recipe's hardware.precision decides.
