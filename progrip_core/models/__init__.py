"""The networks, in torch: point encoders, program generators and the occupancy decoder."""
