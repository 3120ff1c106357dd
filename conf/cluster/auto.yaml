# Train in one process. Use Ray if there are several GPUs, trainers or partitions, or a cluster address.
{}
