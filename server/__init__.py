"""The Flower ServerApp, aggregation, and the curious plugin."""
