"""What runs on a node. It knows nothing of Temporal.

Six folders are processes. No other folder here imports them, and only the last borrows from two others:

    agent/      one for each node: takes jobs from `ranksnap run`, and passes steps on to their keepers
    keeper/     one for each job on a node: owns the job, runs the steps, and outlives the agent
    init/       PID 1 inside each job
    holder/     one for each GPU, during an operation: copies the memory that the ranks own
    probe/      one end of a measurement of the link between two nodes
    trial/      the job of `doctor --trial`, which calls the drivers as the holder and the probe do

The rest are libraries. Each imports only those that come after it:

    pods/       which pod a caller is in, and the files of its container
    network/    a job's addresses and names, which follow it
    job_files/  the files that a job needs, and the temporary ones that travel with it
    state/      the messages between `run`, the agent and a keeper, and their folders on the node
    criu/       running CRIU, and reading and editing its images
    gpu/        the CUDA checkpoint states, the gate, owned memory and the staging files
    ranks/      the keeper's end of the libraries that are loaded into ranks
    sandbox/    a job's namespaces, /dev/shm and streams, and the messages between a keeper and init
    linux/      /proc, sockets and system calls
"""
