"""The stand-in driver is as harsh as docs/stand-in.md says, seen through NVIDIA's bindings."""
