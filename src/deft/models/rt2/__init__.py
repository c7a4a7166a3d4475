"""RT-2, with OpenVLA and OpenVLA-OFT: actions as text tokens."""
