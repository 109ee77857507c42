"""What users run beside the operators: `configure`, `explain`, the tuner, the demo and `info`."""
