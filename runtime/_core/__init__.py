"""What every operator stands on: the manifest, devices, tensor descriptions and remembered plans."""
