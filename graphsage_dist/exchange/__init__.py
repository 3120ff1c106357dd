"""Export a snapshot in the formats of other tools: NVIDIA's fraud training layout, PyTorch Geometric and Parquet."""
