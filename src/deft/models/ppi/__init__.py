"""PPI: point flow, keyposes and then actions for several hands, from a 3D field of features."""
