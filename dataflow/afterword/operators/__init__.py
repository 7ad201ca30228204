"""The dataflow's operators, which apply the stages' logic to batches and state. They know no engine."""
