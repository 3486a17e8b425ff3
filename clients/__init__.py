"""The Flower ClientApp and its local training."""
