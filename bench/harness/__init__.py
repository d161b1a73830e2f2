"""Running a measurement: processes, turns, the workload and the machine."""
