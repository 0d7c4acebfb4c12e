"""Real engines under load and faults, and a checker of what they did. See chaos/README.md.

To extend it, write a module and list it in one place:

- a kind of job, with its own rules: `workloads.WORKLOADS`;
- a store, a broker or worker processes: `rigs.RIGS`;
- a fault: `faults.FAULTS`. Those that exist apply to every process and server of a rig.
"""
