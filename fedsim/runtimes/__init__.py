"""A runtime decides where the one ServerApp and the one ClientApp run."""
