"""The networks of the anomaly recipes. Each takes the (B, C + 2, H, W) inputs that `preprocessing` describes."""
