# On each machine, with RANK from 0 and the address of machine 0:
# accelerate launch --config_file launch/accelerate/several-machines.yaml \
#     --machine_rank RANK --main_process_ip ADDRESS -m dualtrain train RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # The GPUs of all machines together.
gpu_ids: all
main_process_port: 29500
rdzv_backend: static  # Machine 0 then always has rank 0, which keeps the run folder.
same_network: true
mixed_precision: "no"  # The recipe's hardware.precision decides.
