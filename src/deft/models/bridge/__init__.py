"""BridgeVLA: keyposes from heatmaps on three views of a point cloud."""
